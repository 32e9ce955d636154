-- Everything that decides what a publication's tables contain, as one JSON document from one
-- snapshot. It reads catalogs only and locks no table, so DDL on one table cannot stall it.
-- $1: the publication. $2: one table's oid, or NULL for all.
-- Columns that older servers lack are read through to_jsonb.
WITH RECURSIVE publication AS (
  SELECT p.oid, p.xmin AS changed_by, p.puballtables, p.pubviaroot,
         p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate AS complete,
         to_jsonb(p) ->> 'pubgencols' = 's' AS generated
  FROM pg_publication p WHERE p.pubname = $1
), above (rel) AS (
  SELECT $2::oid UNION SELECT inhparent FROM above, LATERAL (SELECT inhparent FROM pg_inherits WHERE inhrelid = rel OFFSET 0) i
), below (rel) AS (
  SELECT $2::oid UNION SELECT inhrelid FROM below, LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = rel OFFSET 0) i
), listed AS (
  SELECT r.prrelid AS rel, r.oid,
         to_jsonb(r) ->> 'prqual' IS NOT NULL AS filtered,
         nullif(to_jsonb(r) -> 'prattrs', 'null') AS columns
  FROM pg_publication_rel r JOIN publication p ON p.oid = r.prpubid WHERE r.prrelid {is_concerned}
), schemas AS (
  SELECT n.pnnspid AS namespace, n.oid
  FROM {publication_namespace} n JOIN publication p ON p.oid = n.pnpubid
), published AS (
  SELECT rel FROM listed
  UNION
  SELECT c.oid FROM pg_class c
  WHERE (SELECT puballtables OR EXISTS (SELECT FROM schemas) FROM publication)
    AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND c.oid >= 16384 AND c.oid {is_concerned}
    AND ((SELECT puballtables FROM publication) OR c.relnamespace IN (SELECT namespace FROM schemas))
), tree AS (
  SELECT rel AS root, rel, '' AS attached_by, '{}'::int8[] AS attach_xids FROM published
  UNION ALL
  SELECT t.root, i.inhrelid, t.attached_by || ' ' || i.xmin::text,
         -- A system column's row keeps the transaction that created its table.
         t.attach_xids || ARRAY(
           SELECT i.xmin::text::int8 FROM pg_attribute WHERE attrelid = i.inhrelid AND attnum = -1 AND xmin <> i.xmin)
  FROM tree t JOIN pg_inherits i ON i.inhparent = t.rel
  -- Queries leave out a partition once DETACH CONCURRENTLY has begun.
  WHERE (SELECT relispartition FROM pg_class WHERE oid = i.inhrelid) AND NOT i.inhdetachpending
), members AS (
  SELECT * FROM tree
  WHERE root NOT IN (SELECT rel FROM tree WHERE rel <> root) AND ($2::oid IS NULL OR root = $2)
), types AS (
  SELECT a.atttypid AS oid FROM members m, LATERAL (
    SELECT atttypid FROM pg_attribute WHERE attrelid = m.rel AND attnum > 0 AND NOT attisdropped OFFSET 0
  ) a WHERE m.rel = m.root
  UNION
  SELECT part.oid FROM types, LATERAL (
    SELECT unnest(ARRAY[typbasetype, typelem]
      || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)
      || ARRAY(SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)))
    FROM pg_type t WHERE t.oid = types.oid
  ) part (oid) WHERE part.oid <> 0
), relations AS (
  SELECT m.root, json_build_object(
    'oid', c.oid::int8,
    'schema', n.nspname,
    'schema_oid', n.oid::int8,
    'schema_mark', n.xmin::text::int8,
    'name', c.relname,
    'mark', {mark},
    'kind', c.relkind,
    'logged', c.relpersistence = 'p',
    'storage', c.relfilenode::text || m.attached_by || coalesce(
      (SELECT ' detaching ' || min(xmin::text) FROM pg_inherits WHERE inhparent = c.oid AND inhdetachpending), '')
      -- While it is in a published schema, its filter does not apply.
      || coalesce((
        SELECT ' moved ' || min(xmin::text) FROM pg_depend
        WHERE classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = 'pg_namespace'::regclass
          AND EXISTS (SELECT FROM schemas) AND c.oid IN (SELECT rel FROM listed WHERE filtered)), ''),
    'columns_mark', (SELECT sum(xmin::text::int8)::int8 FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
    -- ATTACH writes every column's row, and PARTITION OF leaves them as it made them with the system columns'.
    'born_by', CASE WHEN c.relispartition AND c.relfilenode IN (0, c.oid) THEN (
      SELECT made.xmin::text::int8 FROM pg_attribute made
      WHERE attrelid = c.oid AND attnum = -1 AND EXISTS (
        SELECT FROM pg_attribute a
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND a.attinhcount > 0
          AND a.xmin = made.xmin AND a.cmin = made.cmin AND a.xmax = '0')) END,
    'toast', c.reltoastrelid::int8,
    'toast_is_alone', (
      SELECT made.xmin <> ALL (SELECT xmin FROM pg_attribute WHERE attrelid = c.oid)
      FROM pg_attribute made WHERE attrelid = c.reltoastrelid AND attnum = -1),
    'ancestors', CASE WHEN m.rel = m.root AND c.relispartition
      THEN ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid) ELSE '{}' END,
    'attach_xids', m.attach_xids,
    'published_alone', m.rel IN (SELECT rel FROM published) OR EXISTS (SELECT FROM schemas),
    'identity', c.relreplident,
    'has_parent', EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid),
    'hidden_rows', row_security_active(c.oid),
    'schema_usable', has_schema_privilege(n.oid, 'USAGE') IS NOT FALSE,
    'listing', CASE WHEN s.oid IS NULL THEN (
      SELECT json_build_object('oid', oid::int8, 'filtered', filtered, 'columns', columns) FROM listed WHERE rel = c.oid
    ) END,
    'schema_listing', s.oid::text || ' ' || (
      SELECT min(xmin::text) FROM pg_depend
      WHERE classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = 'pg_namespace'::regclass
    ),
    'attributes', ARRAY(
      SELECT json_build_object(
        'number', attnum, 'name', attname, 'dropped', attisdropped, 'generated', attgenerated,
        'type_oid', atttypid::int8, 'type_name', format_type(atttypid, atttypmod), 'not_null', attnotnull,
        'loose', attcollation IN (SELECT oid FROM pg_collation WHERE NOT collisdeterministic),
        'backfilled', atthasmissing,
        'fill', CASE WHEN octet_length(array_to_string(attmissingval, '')) <= 8192 THEN array_to_string(attmissingval, '') END,
        'readable', has_column_privilege(c.oid, attnum, 'SELECT'))
      FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
    'indexes', ARRAY(
      SELECT json_build_object(
        'name', (SELECT relname FROM pg_class WHERE oid = indexrelid), 'primary', indisprimary,
        'constraint_oid', coalesce(
          (SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND conindid = indexrelid AND contype IN ('p', 'u')),
          indexrelid)::int8,
        'identity', indisreplident, 'immediate', indimmediate, 'columns', (indkey::int2[])[0:indnkeyatts - 1])
      FROM pg_index
      WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
      ORDER BY indexrelid)
  ) AS relation
  FROM members m
  JOIN pg_class c ON c.oid = m.rel
  JOIN pg_namespace n ON n.oid = c.relnamespace
  LEFT JOIN schemas s ON s.namespace = n.oid
  ORDER BY m.root, m.rel <> m.root, m.rel
)
SELECT decode(replace(json_build_object(
  'role', current_user,
  'publication', (
    SELECT json_build_object(
      'oid', oid::int8, 'changed_by', changed_by::text, 'complete', complete, 'via_root', pubviaroot,
      'generated', coalesce(generated, false), 'all_tables', puballtables,
      'has_column_lists', current_setting('server_version_num')::int >= 150000,
      'follows_attachment', current_setting('server_version_num')::int >= 150000)
    FROM publication),
  'tables', ARRAY(SELECT json_agg(relation) FROM relations GROUP BY root ORDER BY root),
  'types', ARRAY(
    SELECT json_build_object(
      'oid', t.oid::int8, 'base', t.typbasetype::int8,
      'element', CASE WHEN t.typoutput = 'array_out'::regproc THEN t.typelem::int8 ELSE 0 END,
      'delimiter', t.typdelim, 'is_enum', t.typtype = 'e', 'relation', t.typrelid::int8,
      'parts', ARRAY(SELECT atttypid::int8 FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 ORDER BY attnum),
      'subtypes', ARRAY(SELECT rngsubtype::int8 FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)),
      'labels', ARRAY(SELECT json_build_array(oid::int8, enumlabel) FROM pg_enum WHERE enumtypid = t.oid ORDER BY oid),
      'name_versions', ARRAY(
        SELECT json_build_array(oid::int8, xmin::text) FROM pg_enum WHERE enumtypid = t.oid
        UNION ALL
        SELECT json_build_array(t.oid::int8, md5(string_agg(mark, ' ' ORDER BY mark)))
        FROM {named} named WHERE t.oid = ANY (named.types) HAVING count(*) > 0))
    FROM pg_type t WHERE t.oid = ANY (ARRAY(SELECT oid FROM types)) ORDER BY t.oid)
-- As bytes that nothing has converted or verified, since one bad name would fail the whole document.
)::text, '\', '\\'), 'escape')
