-- The schema of a throwaway database: which groups a user is in, and what each group may open.
CREATE TABLE tenants (id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE users (
  id int PRIMARY KEY, tenant_id int REFERENCES tenants, email text UNIQUE, name text, deleted_at timestamptz
);
CREATE TABLE members (
  tenant_id int REFERENCES tenants, user_name text, group_name text,
  PRIMARY KEY (tenant_id, user_name, group_name)
);
CREATE TABLE grants (
  tenant_id int REFERENCES tenants, group_name text, resource text, can_write boolean NOT NULL DEFAULT false,
  PRIMARY KEY (tenant_id, group_name, resource)
);

INSERT INTO tenants VALUES (1, 'Tenant One'), (2, 'Tenant Two'), (3, 'Tenant Three'), (4, 'Tenant Four');
INSERT INTO users VALUES
  (1, 1, 'ann@example.com', 'Ann'), (2, 1, 'bo@example.com', 'Bo'), (3, 2, 'cy@example.com', 'Cy'), (4, 3, 'di@example.com', 'Di');
INSERT INTO members SELECT id, m.* FROM tenants, (VALUES ('user1', 'finance'), ('user2', 'support')) m;
INSERT INTO grants SELECT id, g.* FROM tenants, (VALUES ('finance', 'ledger', true), ('support', 'tickets', false)) g;
