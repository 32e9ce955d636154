-- The objects whose names the values of some types print.
(SELECT types, mark || ' ' || n.xmin AS mark, CASE objects.xmax WHEN '0' THEN n.xmax ELSE objects.xmax END AS xmax
 FROM (
  SELECT '{regclass}'::regtype[], relnamespace, oid || ' ' || xmin, xmax FROM pg_class WHERE oid >= 16384
  UNION ALL SELECT '{regtype, regprocedure, regoperator}', typnamespace, oid || ' ' || xmin, xmax FROM pg_type WHERE oid >= 16384
  UNION ALL SELECT '{regproc, regprocedure}', pronamespace, oid || ' ' || xmin, xmax FROM pg_proc WHERE oid >= 16384
  UNION ALL SELECT '{regoper, regoperator}', oprnamespace, oid || ' ' || xmin, xmax FROM pg_operator WHERE oid >= 16384
  UNION ALL SELECT '{regcollation}', collnamespace, oid || ' ' || xmin, xmax FROM pg_collation WHERE oid >= 16384
  UNION ALL SELECT '{regconfig}', cfgnamespace, oid || ' ' || xmin, xmax FROM pg_ts_config
  UNION ALL SELECT '{regdictionary}', dictnamespace, oid || ' ' || xmin, xmax FROM pg_ts_dict
  UNION ALL SELECT '{regnamespace}', oid, oid::text, xmax FROM pg_namespace
  UNION ALL SELECT '{regrole, aclitem}', 'pg_catalog'::regnamespace, oid || ' ' || rolname, '0' FROM pg_roles
 ) objects (types, namespace, mark, xmax)
 JOIN pg_namespace n ON n.oid = objects.namespace
 WHERE n.nspname !~ '^pg_(temp|toast)')
