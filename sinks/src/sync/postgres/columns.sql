-- Follows `WITH RECURSIVE root(oid) AS (...),`.
ancestor(oid) AS (
  SELECT oid FROM root
  UNION SELECT inhparent FROM ancestor JOIN pg_inherits ON inhrelid = ancestor.oid),
typed(number, type) AS (
  SELECT attnum, atttypid FROM root JOIN pg_attribute ON attrelid = root.oid
  WHERE attnum > 0 AND NOT attisdropped
  UNION ALL SELECT number, typbasetype FROM typed JOIN pg_type ON oid = type WHERE typtype = 'd')
SELECT
  a.attname,
  format_type(a.atttypid, a.atttypmod),
  format_type(type, -1),
  CASE WHEN a.attidentity <> '' THEN
    format('nextval(%L)', pg_get_serial_sequence(root.oid::regclass::text, a.attname))
  ELSE coalesce(
    (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = root.oid AND adnum = number),
    (SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type WHERE oid = a.atttypid))
  END,
  a.attgenerated <> '',
  a.attidentity = 'a',
  EXISTS (
    SELECT FROM pg_depend
    WHERE refclassid = 'pg_class'::regclass AND refobjid = root.oid AND refobjsubid = number
      AND classid <> 'pg_attrdef'::regclass
      -- Neither NOT NULL, nor a key that watchd is about to replace.
      AND NOT EXISTS (
        SELECT FROM pg_constraint c
        WHERE classid = 'pg_constraint'::regclass AND c.oid = objid AND contype IN ('n', 'p'))),
  (SELECT ancestor.oid::regclass FROM ancestor JOIN pg_attribute origin ON origin.attrelid = ancestor.oid
   WHERE a.attinhcount > 0 AND origin.attname = a.attname AND origin.attinhcount = 0 LIMIT 1),
  a.attnotnull
FROM root, typed
JOIN pg_type t ON t.oid = type AND t.typtype <> 'd'
JOIN pg_attribute a ON a.attnum = number
WHERE a.attrelid = root.oid
ORDER BY number
