//! Conditions, column lists and indexes, on ordinary tables with an `id` key.

mod caches;
mod commands;
mod random;

/// Forty users in four ranges, each of which has some of every tenant.
const USERS: &str = "
    CREATE TABLE tenants (id int PRIMARY KEY, name text);
    INSERT INTO tenants SELECT id, 't' || id FROM generate_series(0, 3) id;
    CREATE TABLE users (id int PRIMARY KEY, tenant_id int, email text, big text);
    ALTER TABLE users ALTER big SET STORAGE EXTERNAL;
    INSERT INTO users SELECT id, id % 4, 'u' || id, repeat('x', 3000 * (id % 10 = 1)::int) FROM generate_series(1, 40) id;
    CREATE PUBLICATION watchd FOR TABLE tenants, users";
