CREATE TABLE memberships (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant bigint NOT NULL, user_name text NOT NULL, group_name text NOT NULL
);
CREATE TABLE permissions (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant bigint NOT NULL, group_name text NOT NULL, resource text NOT NULL
);
CREATE PUBLICATION watchd FOR TABLE memberships, permissions;

INSERT INTO memberships (tenant, user_name, group_name)
    SELECT tenant, 'ada', 'finance' FROM generate_series(1, 100) tenant;
INSERT INTO permissions (tenant, group_name, resource)
    SELECT tenant, 'finance', 'ledger' FROM generate_series(1, 100) tenant;
