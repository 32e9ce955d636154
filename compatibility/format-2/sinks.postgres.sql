CREATE TABLE public.t (
    tenant integer NOT NULL,
    name text NOT NULL,
    price numeric,
    size text
);
CREATE TABLE public.watchd_cursors (
    sink text NOT NULL,
    start_key text NOT NULL,
    end_key text,
    epoch bigint NOT NULL,
    version text,
    cursor text
);
CREATE TABLE public.watchd_event_schemas (
    archive text NOT NULL,
    seq bigint NOT NULL,
    table_name text NOT NULL,
    schema text NOT NULL
);
CREATE TABLE public.watchd_events (
    archive text NOT NULL,
    seq bigint NOT NULL,
    type text NOT NULL,
    table_name text,
    version text COLLATE pg_catalog."C",
    ordinal bigint,
    xid bigint,
    "time" timestamp with time zone NOT NULL,
    key jsonb,
    data jsonb
);
CREATE TABLE public.watchd_row_counts (
    name text NOT NULL,
    row_count bigint NOT NULL
);
CREATE TABLE public.watchd_sinks (
    name text NOT NULL,
    kind text NOT NULL,
    format integer NOT NULL,
    state text
);
CREATE TABLE public.watchd_tables (
    name text NOT NULL,
    sink text NOT NULL,
    source text NOT NULL,
    fingerprint text NOT NULL,
    identity text NOT NULL,
    layout text NOT NULL
);
INSERT INTO public.t VALUES (1, 'é1', 0.25000000000000000000, 'small');
INSERT INTO public.t VALUES (2, 'é2', 0.50000000000000000000, 'small');
INSERT INTO public.t VALUES (3, 'é3', 0.75000000000000000000, 'small');
INSERT INTO public.t VALUES (4, 'é4', 1.00000000000000000000, 'small');
INSERT INTO public.t VALUES (5, 'é5', 1.2500000000000000, 'small');
INSERT INTO public.t VALUES (6, 'é6', 1.5000000000000000, 'small');
INSERT INTO public.t VALUES (7, 'é7', 1.7500000000000000, 'small');
INSERT INTO public.t VALUES (8, 'é8', 2.0000000000000000, 'small');
INSERT INTO public.t VALUES (9, 'é9', 2.2500000000000000, 'small');
INSERT INTO public.t VALUES (10, 'é10', 2.5000000000000000, 'small');
INSERT INTO public.t VALUES (11, 'é11', 2.7500000000000000, 'small');
INSERT INTO public.t VALUES (12, 'é12', 4.0000000000000000, 'small');
INSERT INTO public.watchd_cursors VALUES ('sync-t', '', NULL, 1798868879523202, '6640fcc8fbd17-0000000001dbd8a0', 'c1CJP6vuT8gZkDEg4Il_q-5PyBmQMQoLHvDhoIcHVibGljLnQiCQib-r7k_IGZAylDQHbkRoq3dEohCbG2eswPZAYAEKCx7w4aEQigse8OEOwFGN6mp-b8gZkDUACnXV0g');
INSERT INTO public.watchd_cursors VALUES ('archive-t', '', NULL, 1798868883522960, '6640fcc8fbd17-0000000001dbe770', 'c1CJP6vuT8gZkDEg4Il_q-5PyBmQMQ8M7vDhoIcHVibGljLnQiCQib-r7k_IGZAylDQHbkRoq3dEohCbG2eswPZAYAEPDO7w4aEQjwzu8OEPgFGO3zw-b8gZkDUABlZiCQ');
INSERT INTO public.watchd_event_schemas VALUES ('archive-t', 2, 'public.t', '{"columns":[{"name":"tenant","type_name":"integer","kind":2,"array":false,"loose":false},{"name":"name","type_name":"text","kind":0,"array":false,"loose":false},{"name":"price","type_name":"numeric","kind":4,"array":false,"loose":false},{"name":"size","type_name":"public.size","kind":0,"array":false,"loose":false}],"key":[0,1],"column_numbers":[1,2,3,4]}');
INSERT INTO public.watchd_event_schemas VALUES ('archive-t', 17, 'public.t', '{"columns":[{"name":"tenant","type_name":"integer","kind":2,"array":false,"loose":false},{"name":"name","type_name":"text","kind":0,"array":false,"loose":false},{"name":"price","type_name":"numeric","kind":4,"array":false,"loose":false},{"name":"size","type_name":"public.size","kind":0,"array":false,"loose":false}],"key":[0,1],"column_numbers":[1,2,3,4]}');
INSERT INTO public.watchd_event_schemas VALUES ('archive-t', 22, 'public.t', '{"columns":[{"name":"tenant","type_name":"integer","kind":2,"array":false,"loose":false},{"name":"name","type_name":"text","kind":0,"array":false,"loose":false},{"name":"price","type_name":"numeric","kind":4,"array":false,"loose":false},{"name":"size","type_name":"public.size","kind":0,"array":false,"loose":false}],"key":[0,1],"column_numbers":[1,2,3,4]}');
INSERT INTO public.watchd_event_schemas VALUES ('archive-t', 27, 'public.t', '{"columns":[{"name":"tenant","type_name":"integer","kind":2,"array":false,"loose":false},{"name":"name","type_name":"text","kind":0,"array":false,"loose":false},{"name":"price","type_name":"numeric","kind":4,"array":false,"loose":false},{"name":"size","type_name":"public.size","kind":0,"array":false,"loose":false},{"name":"note","type_name":"text","kind":0,"array":false,"loose":false}],"key":[0,1],"column_numbers":[1,2,3,4,5]}');
INSERT INTO public.watchd_events VALUES ('archive-t', 1, 'resync', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', NULL, NULL);
INSERT INTO public.watchd_events VALUES ('archive-t', 2, 'schema', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', NULL, NULL);
INSERT INTO public.watchd_events VALUES ('archive-t', 3, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["1", "é1"]', '{"name": "é1", "size": "small", "price": "0.25000000000000000000", "tenant": "1"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 4, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["2", "é2"]', '{"name": "é2", "size": "small", "price": "0.50000000000000000000", "tenant": "2"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 5, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["3", "é3"]', '{"name": "é3", "size": "small", "price": "0.75000000000000000000", "tenant": "3"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 6, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["4", "é4"]', '{"name": "é4", "size": "small", "price": "1.00000000000000000000", "tenant": "4"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 7, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["5", "é5"]', '{"name": "é5", "size": "small", "price": "1.2500000000000000", "tenant": "5"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 8, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["6", "é6"]', '{"name": "é6", "size": "small", "price": "1.5000000000000000", "tenant": "6"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 9, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["7", "é7"]', '{"name": "é7", "size": "small", "price": "1.7500000000000000", "tenant": "7"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 10, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["8", "é8"]', '{"name": "é8", "size": "small", "price": "2.0000000000000000", "tenant": "8"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 11, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["9", "é9"]', '{"name": "é9", "size": "small", "price": "2.2500000000000000", "tenant": "9"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 12, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["10", "é10"]', '{"name": "é10", "size": "small", "price": "2.5000000000000000", "tenant": "10"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 13, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["11", "é11"]', '{"name": "é11", "size": "small", "price": "2.7500000000000000", "tenant": "11"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 14, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', '["12", "é12"]', '{"name": "é12", "size": "small", "price": "3.0000000000000000", "tenant": "12"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 15, 'snapshot_end', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:02.921598+00', NULL, NULL);
INSERT INTO public.watchd_events VALUES ('archive-t', 16, 'progress', NULL, '6640fcc8fbd17-0000000001da5340', NULL, NULL, '2027-01-02 05:48:02.92295+00', NULL, '{"cursor": "c1CJP6vuT8gZkDEg4Il_q-5PyBmQMQwKbpDhoIcHVibGljLnQiCQib-r7k_IGZAylDQHbkRoq3dEohCbG2eswPZAYAEMCm6Q4aEQjYq-QOENsFGJGgjOb8gZkDUAC4XLld"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 17, 'schema', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:03.23912+00', NULL, NULL);
INSERT INTO public.watchd_events VALUES ('archive-t', 18, 'progress', NULL, '6640fcc8fbd17-0000000001db55d0', NULL, NULL, '2027-01-02 05:48:03.239887+00', NULL, '{"cursor": "c1CJP6vuT8gZkDEg4Il_q-5PyBmQMQ0KvtDhoIcHVibGljLnQiCQib-r7k_IGZAylDQHbkRoq3dEohCbG2eswPZAYAEMCQ7w4aEQjAkO8OEOYFGKPhoOb8gZkDUABYASz-LAo"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 19, 'repair', 'public.t', '6640fcc8fbd17-0000000001db55d0', NULL, NULL, '2027-01-02 05:48:03.240802+00', NULL, '{"detail": "the table was rewritten or truncated, or its partitions changed", "missed": "nothing", "reason": "schema_changed"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 20, 'row', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:03.240802+00', '["12", "é12"]', '{"name": "é12", "size": "small", "price": "4.0000000000000000", "tenant": "12"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 21, 'progress', NULL, '6640fcc8fbd17-0000000001dbc7b0', NULL, NULL, '2027-01-02 05:48:03.241121+00', NULL, '{"cursor": "c1CJP6vuT8gZkDEg4Il_q-5PyBmQMQsI_vDhoIcHVibGljLnQiCQib-r7k_IGZAylDQHbkRoq3dEohCbG2eswPZAYAEMCQ7w4aEQjAkO8OEOYFGKPhoOb8gZkDUAD0qQZy"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 22, 'schema', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:03.819105+00', NULL, NULL);
INSERT INTO public.watchd_events VALUES ('archive-t', 23, 'insert', 'public.t', '6640fcc8fbd17-0000000001dbe1b8', 0, 756, '2027-01-02 05:48:03.697253+00', '["13", "new"]', '{"name": "new", "size": "large", "price": null, "tenant": "13"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 24, 'delete', 'public.t', '6640fcc8fbd17-0000000001dbe1b8', 1, 756, '2027-01-02 05:48:03.697253+00', '["2", "é2"]', '{"name": "é2", "size": null, "price": null, "tenant": "2"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 25, 'progress', NULL, '6640fcc8fbd17-0000000001dbe1b8', NULL, NULL, '2027-01-02 05:48:03.820085+00', NULL, '{"cursor": "c1CJP6vuT8gZkDEg4Il_q-5PyBmQMQuMPvDhoIcHVibGljLnQiCQib-r7k_IGZAylDQHbkRoq3dEohCbG2eswPZAYAEPDO7w4aEQjwzu8OEPgFGO3zw-b8gZkDUABYAfRqiCE"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 26, 'alter', 'public.t', '6640fcc8fbd17-0000000001dbe5e0', NULL, NULL, '2027-01-02 05:48:03.82162+00', NULL, '{"add": {"note": null}, "drop": [], "rename": {}}');
INSERT INTO public.watchd_events VALUES ('archive-t', 27, 'schema', 'public.t', NULL, NULL, NULL, '2027-01-02 05:48:03.82162+00', NULL, NULL);
INSERT INTO public.watchd_events VALUES ('archive-t', 28, 'delete', 'public.t', '6640fcc8fbd17-0000000001dbe5e0', 0, 757, '2027-01-02 05:48:03.7312+00', '["1", "é1"]', '{"": "same_row", "name": "é1", "note": null, "size": null, "price": null, "tenant": "1"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 29, 'insert', 'public.t', '6640fcc8fbd17-0000000001dbe5e0', 1, 757, '2027-01-02 05:48:03.7312+00', '["7", "é1"]', '{"name": "é1", "note": "moved", "size": "small", "price": "0.25000000000000000000", "tenant": "7"}');
INSERT INTO public.watchd_events VALUES ('archive-t', 30, 'progress', NULL, '6640fcc8fbd17-0000000001dbe620', NULL, NULL, '2027-01-02 05:48:03.822301+00', NULL, '{"cursor": "c1CJP6vuT8gZkDEg4Il_q-5PyBmQMQoMzvDhoIcHVibGljLnQiCQib-r7k_IGZAylDQHbkRoq3dEohCbG2eswPZAYAEPDO7w4aEQjwzu8OEPgFGO3zw-b8gZkDUACEGN5K"}');
INSERT INTO public.watchd_row_counts VALUES ('public.t', 12);
INSERT INTO public.watchd_sinks VALUES ('sync-t', 'sync', 1, NULL);
INSERT INTO public.watchd_sinks VALUES ('archive-t', 'archive', 1, '{"seq":30,"tables":["public.t"],"known":["public.t"]}');
INSERT INTO public.watchd_tables VALUES ('public.t', 'sync-t', 'public.t', 'e4bdf86586b92adc', '16500', '{"key":["tenant","name"],"columns":{"name":"text","price":"numeric","size":"text","tenant":"integer"},"filled":{"name":2,"price":3,"size":4,"tenant":1},"retired":[]}');
ALTER TABLE ONLY public.t
    ADD CONSTRAINT t_pkey PRIMARY KEY (tenant, name);
ALTER TABLE ONLY public.watchd_cursors
    ADD CONSTRAINT watchd_cursors_pkey PRIMARY KEY (sink, start_key);
ALTER TABLE ONLY public.watchd_event_schemas
    ADD CONSTRAINT watchd_event_schemas_pkey PRIMARY KEY (archive, seq);
ALTER TABLE ONLY public.watchd_events
    ADD CONSTRAINT watchd_events_pkey PRIMARY KEY (archive, seq);
ALTER TABLE ONLY public.watchd_row_counts
    ADD CONSTRAINT watchd_row_counts_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.watchd_sinks
    ADD CONSTRAINT watchd_sinks_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.watchd_tables
    ADD CONSTRAINT watchd_tables_pkey PRIMARY KEY (name);
