-- Follows `WITH RECURSIVE tree(oid) AS (...)`. Gives each thing's kind and name, the roles in which
-- it is enabled, and whether it fires in this session.
SELECT DISTINCT kind, name, enabled::text,
  enabled = 'A' OR enabled = CASE current_setting('session_replication_role')
    WHEN 'replica' THEN 'R' ELSE 'O' END::"char"
FROM (
  SELECT 'other relation', relname::text, 'A'::"char"
  FROM tree JOIN pg_class USING (oid) WHERE relkind NOT IN ('r', 'p')
  UNION ALL
  SELECT 'unlogged', oid::regclass::text, 'A'
  FROM tree JOIN pg_class USING (oid) WHERE relkind = 'r' AND relpersistence <> 'p'
  UNION ALL
  SELECT 'row security', quote_ident(current_user), 'A'
  FROM tree JOIN pg_class USING (oid) WHERE NOT relispartition AND row_security_active(oid)
  UNION ALL
  SELECT 'no privilege', quote_ident(current_user), 'A'
  FROM tree JOIN pg_class USING (oid)
  WHERE NOT relispartition AND relkind IN ('r', 'p')
    AND NOT (has_table_privilege(oid, 'DELETE') AND has_any_column_privilege(oid, 'SELECT')
      AND has_any_column_privilege(oid, 'INSERT') AND has_any_column_privilege(oid, 'UPDATE'))
  UNION ALL
  SELECT 'rule', quote_ident(rulename), ev_enabled
  FROM tree JOIN pg_rewrite ON ev_class = tree.oid WHERE ev_type <> '1'
  UNION ALL
  SELECT 'trigger', quote_ident(tgname), tgenabled
  FROM tree JOIN pg_trigger ON tgrelid = tree.oid WHERE NOT tgisinternal
  UNION ALL
  -- A foreign key works by triggers on both of its tables.
  SELECT
    CASE WHEN condeferrable AND (tgrelid <> confrelid OR (confdeltype = 'a' AND confupdtype = 'a'))
      THEN 'deferrable foreign key' ELSE 'foreign key' END,
    quote_ident(conname), tgenabled
  FROM tree JOIN pg_trigger ON tgrelid = tree.oid
  JOIN pg_constraint c ON c.oid = tgconstraint AND contype = 'f'
) found(kind, name, enabled)
WHERE enabled <> 'D'
ORDER BY 1, 2
