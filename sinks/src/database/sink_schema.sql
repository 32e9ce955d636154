-- The schema of the sinks' own tables: where they are, or else where this role may create them.
-- $1: whether another role's tables will do, as they do for reading.
-- A superuser writes no other role's outside `public`, since anybody with a schema could plant some.
SELECT nspname::text
FROM pg_namespace n
LEFT JOIN pg_class c ON relnamespace = n.oid AND relname = 'watchd_sinks' AND relkind = 'r',
LATERAL (SELECT CASE
  WHEN pg_get_userbyid(relowner) = current_user THEN 1
  WHEN nspname = 'public' AND has_table_privilege(c.oid, 'UPDATE') THEN 2
  WHEN pg_has_role(relowner, 'USAGE') AND NOT current_setting('is_superuser')::bool THEN 3
  WHEN $1 AND has_table_privilege(c.oid, 'SELECT') THEN 4
  WHEN c.oid IS NOT NULL OR NOT has_schema_privilege(n.oid, 'CREATE') THEN NULL
  WHEN nspname = 'public' THEN 5
  WHEN nspname = current_user THEN 6
  WHEN pg_has_role(nspowner, 'USAGE') THEN 7
  ELSE 8
END AS rank) ranked
WHERE rank IS NOT NULL AND has_schema_privilege(n.oid, 'USAGE')
  AND nspname !~ '^pg_' AND nspname <> 'information_schema'
ORDER BY rank, nspname <> 'public', nspname
LIMIT 1
