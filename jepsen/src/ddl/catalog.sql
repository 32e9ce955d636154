-- It locks no table, so that an open transaction cannot stall it.
WITH schemas AS (
  SELECT oid, nspname FROM pg_namespace WHERE nspname IN ('public', 'other')
), published_schemas (oid) AS ({published_schemas})
SELECT json_build_object(
  'major', current_setting('server_version_num')::int / 10000,
  'publication', (
    SELECT json_build_object(
      'has_all_tables', puballtables,
      'is_via_root', pubviaroot,
      'is_narrowed', NOT (pubinsert AND pubupdate AND pubdelete AND pubtruncate),
      'has_generated', to_jsonb(p) ->> 'pubgencols' IS NOT DISTINCT FROM 's',
      'schemas', ARRAY(SELECT nspname FROM schemas JOIN published_schemas USING (oid) ORDER BY 1))
    FROM pg_publication p),
  'relations', ARRAY(
    SELECT json_build_object(
      'oid', c.oid::int8,
      'name', c.oid::regclass,
      'schema', s.nspname,
      'is_partitioned', c.relkind = 'p',
      'is_partition', c.relispartition,
      'is_unlogged', c.relpersistence = 'u',
      'is_detaching', i.inhdetachpending IS TRUE,
      'parent', i.inhparent::int8,
      'identity', c.relreplident,
      'primary_key', (SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
      'unique_index', (SELECT min(conname::text) FROM pg_constraint WHERE conrelid = c.oid AND contype = 'u'),
      'listing', (
        SELECT json_build_object(
          'has_filter', to_jsonb(r) ->> 'prqual' IS NOT NULL, 'columns', to_jsonb(r) -> 'prattrs')
        FROM pg_publication_rel r WHERE prrelid = c.oid),
      'columns', ARRAY(
        SELECT json_build_object(
          'number', attnum, 'name', attname, 'type_name', atttypid::regtype, 'generated', attgenerated)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))
    FROM pg_class c
    JOIN schemas s ON s.oid = c.relnamespace
    LEFT JOIN pg_inherits i ON i.inhrelid = c.oid
    WHERE c.relkind IN ('r', 'p') ORDER BY c.relname, s.nspname),
  'enums', (
    SELECT json_object_agg(name, labels) FROM (
      SELECT enumtypid::regtype, array_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum GROUP BY 1
    ) enums (name, labels)),
  'composites', (
    SELECT json_object_agg(relname, ARRAY(
      SELECT json_build_array(attname, atttypid::regtype) FROM pg_attribute
      WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))
    FROM pg_class c WHERE relkind = 'c')
)::text
