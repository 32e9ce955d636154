-- A column of each type that is compared with Debezium's output, and rows with its edge values.
CREATE EXTENSION hstore;
CREATE EXTENSION citext;
CREATE EXTENSION ltree;
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE TABLE types (
    id int PRIMARY KEY, bool boolean, small smallint, big bigint, oid oid, real real, double double precision,
    price numeric(10, 2), whole numeric(30), free numeric, money money,
    text text, varchar varchar(20), char char(5), bytes bytea, uuid uuid, json json, jsonb jsonb, xml xml,
    date date, time time, time3 time(3), timetz timetz, at timestamp, at0 timestamp(0), at3 timestamp(3),
    atz timestamptz, atz0 timestamptz(0), atz3 timestamptz(3), span interval,
    bit bit, bits bit(12), varbit varbit, varbit9 varbit(9), inet inet, cidr cidr, mac macaddr,
    range int4range, days daterange, point point, mood mood, hstore hstore, citext citext, ltree ltree,
    ints int[], texts text[], prices numeric(10, 2)[], frees numeric[], dates date[], ats timestamp[],
    atzs timestamptz[], uuids uuid[], bools boolean[], doubles float8[], jsons jsonb[], blobs bytea[]);
CREATE FUNCTION fill(first int) RETURNS void LANGUAGE sql AS $$
    INSERT INTO types (id) VALUES (first);
    INSERT INTO types VALUES (
        first + 1, true, 7, 9007199254740993, 4000000000, 1.5, 0.1,
        12.34, 123456789012345678901234567890, 1.500, 1234.56,
        E'zß€😀 "q" \\ \n\t\x01', 'v', 'ab', '\x00ff10', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11',
        '{"b": 1,  "a": [2]}', '{"b": 1, "a": [2]}', '<a>b</a>',
        '2024-02-29', '13:14:15.123456', '13:14:15.12', '13:14:15.5+02', '2024-02-29 13:14:15.123456',
        '2024-02-29 13:14:15', '2024-02-29 13:14:15.12', '2024-02-29 13:14:15.1234+02',
        '2024-02-29 13:14:15+02', '2024-02-29 13:14:15.1+02', '1 year 2 months 3 days 04:05:06.7',
        '1', '101000000011', '0000000110', '101', '10.0.0.1', '10.0.0.0/8', '08:00:2b:01:02:03',
        '[1,5)', '[2024-01-01,2024-02-01)', '(1.5,-2)', 'glad', 'a=>1, "b c"=>NULL, q=>"x\"y"', 'Ab', 'a.b',
        '{1,NULL,3}', '{a,"b c",NULL,""}', '{1.50,NULL}', '{1.50,-2}', '{2024-02-29}', '{"2024-02-29 13:14:15.5"}',
        '{"2024-02-29 13:14:15.5+00"}', '{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}', '{t,f}', '{1.5}',
        ARRAY['{"a": 1}']::jsonb[], ARRAY['\x01']::bytea[]);
    INSERT INTO types VALUES (
        first + 2, false, -32768, -9223372036854775808, 0, -3.4e38, 1e-300,
        -1.28, 0, -0.00128, -0.01,
        '', '', '', '', '00000000-0000-0000-0000-000000000000', 'null', '"s"', 'plain',
        '1969-12-31', '00:00', '23:59:59.999', '00:30:00-05:30', '1969-12-31 23:59:59.999999',
        '1900-01-01', '1969-12-31 23:59:59.999', '1969-12-31 23:59:59+00',
        '1970-01-01 00:00+00', '2000-01-01 00:00+00', '-1 month +2 days -00:00:01',
        '0', '000000000000', '0', '111111111', '::1', '::/0', '00:00:00:00:00:00',
        'empty', '(,)', '(0,0)', 'sad', '', '', '',
        '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}', '{}');
    INSERT INTO types (id, real, double, price, free, date, time, at, at3, atz, span) VALUES
        (first + 3, 'NaN', 'Infinity', 'NaN', 'NaN', 'infinity', '24:00', 'infinity', 'infinity', 'infinity', '0'),
        (first + 4, '-Infinity', '-0', 1.28, 'Infinity', '-infinity', NULL, '-infinity', '-infinity', '-infinity', '100:00'),
        (first + 5, 1e10, 1e21, 0, 1e20, '0044-03-15 BC', NULL, '0044-03-15 12:00 BC', '12000-01-01', '0044-03-15 12:00+00 BC', '-3 years'),
        (first + 6, NULL, NULL, NULL, 0, '12000-01-01', NULL, '1500-01-01', NULL, '12000-01-01 00:00+00', '1 day');
$$;
