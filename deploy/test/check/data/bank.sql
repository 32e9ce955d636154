-- Follows examples/authz/schema.sql. bank.py checks what `transfer` keeps true.
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL, transfers bigint NOT NULL);
CREATE TABLE counter (id int PRIMARY KEY, transfers bigint NOT NULL);
INSERT INTO accounts SELECT id, 0, 0 FROM generate_series(0, 799) id;
INSERT INTO counter VALUES (0, 0);

CREATE PROCEDURE transfer(payer int, payee int, amount int) LANGUAGE sql AS $$
    UPDATE accounts SET balance = balance - amount, transfers = transfers + 1 WHERE id = payer;
    UPDATE accounts SET balance = balance + amount, transfers = transfers + 1 WHERE id = payee;
    UPDATE counter SET transfers = transfers + 1;
$$;

ALTER PUBLICATION watchd ADD TABLE accounts, counter;
CREATE ROLE watchd LOGIN REPLICATION PASSWORD :'password';
GRANT SELECT ON ALL TABLES IN SCHEMA public TO watchd;
