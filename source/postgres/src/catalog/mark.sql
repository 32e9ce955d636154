-- A number that changes with any DDL on the relation `c`, even DDL that is undone, since each
-- catalog row has the transaction that wrote it. ANALYZE and VACUUM write in place, and leave it.
(SELECT sum(xmin::text::int8)::int8 FROM (
  SELECT c.xmin
  UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
  UNION ALL SELECT unnest(ARRAY[i.xmin, (SELECT xmin FROM pg_class WHERE oid = indexrelid)])
            FROM pg_index i WHERE indrelid = c.oid AND indisunique
  UNION ALL SELECT xmin FROM pg_inherits WHERE inhrelid = c.oid
  UNION ALL SELECT xmin FROM pg_inherits WHERE inhparent = c.oid
  UNION ALL SELECT xmin FROM pg_publication_rel WHERE prrelid = c.oid
) written)
