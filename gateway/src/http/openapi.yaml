openapi: 3.1.0
info:
  title: watchd
  version: "1"
  description: >-
    Served by every node, for any keys. Objects may gain fields, and a watch may gain types of line.
    A parameter that is not listed is refused.
security: [{}, { token: [] }]
paths:
  /v1/watch:
    get:
      operationId: watch
      summary: A snapshot of each table, then its changes, with progress
      description: >-
        Act on your copy only at a progress line. If the stream breaks, forget what came after the last
        one, and resume with its cursor. It ends cleanly only at `until`.
        A row that comes to meet the conditions is an insert, and one that ceases to is a delete.
        An alter of a column that a parameter names is a resync, and then an error if the column has gone.
      parameters:
        - name: table
          in: query
          required: true
          description: Spelled as in SQL. Repeat it for several tables, which then share one order.
          schema: { type: array, items: { type: string }, minItems: 1, maxItems: 1024 }
        - $ref: "#/components/parameters/from"
        - $ref: "#/components/parameters/to"
        - $ref: "#/components/parameters/prefix"
        - $ref: "#/components/parameters/where"
        - $ref: "#/components/parameters/where-null"
        - $ref: "#/components/parameters/columns"
        - $ref: "#/components/parameters/text"
        - name: patch
          in: query
          description: Send an `alter` or a `repair` in place of a resync, where that can be done.
          schema: { type: boolean, default: false }
        - name: old
          in: query
          description: Give each update and delete the row as it was before.
          schema: { type: boolean, default: false }
        - name: shard
          in: query
          description: For SDKs. One of a cache group's ranges, as docs/protocol.md describes. Give at most one for each table.
          schema: { type: array, items: { type: string } }
        - name: after
          in: query
          description: The cursor of a progress line. One that was given under other conditions or columns leads to a resync.
          schema: { type: string }
        - name: since
          in: query
          description: >-
            Begin with no snapshot, at the first commit since this RFC 3339 time or this long ago, such as `90s`.
          schema: { type: string }
        - name: until
          in: query
          description: End after the first progress at or past this version, or past `now`.
          schema: { type: string }
        - $ref: "#/components/parameters/timeout"
        - $ref: "#/components/parameters/Watchd-Caller"
        - name: Last-Event-ID
          in: header
          description: A cursor, which outranks `after` and `since`.
          schema: { type: string }
      responses:
        "200":
          description: >-
            One object on each line, or as the data of each server-sent event if `Accept` names those.
            A progress event has its cursor as its id.
          content:
            application/x-ndjson: { schema: { $ref: "#/components/schemas/Line" } }
            text/event-stream: { schema: { $ref: "#/components/schemas/Line" } }
        default: { $ref: "#/components/responses/Error" }
    post:
      operationId: watchByForm
      summary: The same, for parameters that are too long for a URL
      requestBody:
        description: Any of the query parameters of `GET`, in at most 1 MiB.
        content:
          application/x-www-form-urlencoded:
            schema:
              type: object
              properties:
                table: { type: array, items: { type: string }, maxItems: 1024 }
                where: { $ref: "#/components/schemas/Texts" }
                where-null: { $ref: "#/components/schemas/Texts" }
                columns: { $ref: "#/components/schemas/Texts" }
              additionalProperties: { type: string }
      responses:
        "200":
          description: As for `GET`.
          content:
            application/x-ndjson: { schema: { $ref: "#/components/schemas/Line" } }
            text/event-stream: { schema: { $ref: "#/components/schemas/Line" } }
        default: { $ref: "#/components/responses/Error" }
  /v1/scan:
    get:
      operationId: scan
      summary: Rows at one version, in key order
      description: A scan that fails midway is broken off, so check that the body has ended cleanly.
      parameters:
        - $ref: "#/components/parameters/table"
        - $ref: "#/components/parameters/from"
        - $ref: "#/components/parameters/to"
        - $ref: "#/components/parameters/prefix"
        - $ref: "#/components/parameters/where"
        - $ref: "#/components/parameters/where-null"
        - $ref: "#/components/parameters/columns"
        - $ref: "#/components/parameters/text"
        - $ref: "#/components/parameters/fresh"
        - $ref: "#/components/parameters/timeout"
      responses:
        "200":
          description: >-
            One row on each line. If no index served the conditions, the header `Watchd-Missing-Index` has the
            column, percent-encoded, on which `watchd index add` would help.
          headers: { Watchd-Version: { $ref: "#/components/headers/Version" } }
          content: { application/x-ndjson: { schema: { $ref: "#/components/schemas/Row" } } }
        default: { $ref: "#/components/responses/Error" }
  /v1/get:
    get:
      operationId: get
      summary: One row
      description: >-
        If there is none that meets the conditions, the error's code is `no_row`, and it has the version's header too.
      parameters:
        - $ref: "#/components/parameters/table"
        - name: key
          in: query
          required: true
          description: One value, or a JSON array with a value for each key column.
          schema: { type: string }
        - $ref: "#/components/parameters/where"
        - $ref: "#/components/parameters/where-null"
        - $ref: "#/components/parameters/columns"
        - $ref: "#/components/parameters/text"
        - $ref: "#/components/parameters/fresh"
        - $ref: "#/components/parameters/timeout"
      responses:
        "200":
          description: The row.
          headers: { Watchd-Version: { $ref: "#/components/headers/Version" } }
          content: { application/json: { schema: { $ref: "#/components/schemas/Row" } } }
        default: { $ref: "#/components/responses/Error" }
  /v1/get-many:
    get:
      operationId: getMany
      summary: The rows with some keys, at one version
      description: Together they must fit in 64 MiB.
      parameters:
        - $ref: "#/components/parameters/table"
        - name: key
          in: query
          required: true
          description: As for one row, and repeated for each.
          schema: { type: array, items: { type: string }, minItems: 1, maxItems: 1000 }
        - $ref: "#/components/parameters/where"
        - $ref: "#/components/parameters/where-null"
        - $ref: "#/components/parameters/columns"
        - $ref: "#/components/parameters/text"
        - $ref: "#/components/parameters/fresh"
        - $ref: "#/components/parameters/timeout"
      responses:
        "200": { $ref: "#/components/responses/Rows" }
        default: { $ref: "#/components/responses/Error" }
    post:
      operationId: getManyByForm
      summary: The same, for keys that are too long for a URL
      requestBody:
        description: Any of the query parameters of `GET`, in at most 1 MiB.
        content:
          application/x-www-form-urlencoded:
            schema:
              type: object
              properties:
                key: { type: array, items: { type: string }, maxItems: 1000 }
                where: { $ref: "#/components/schemas/Texts" }
                where-null: { $ref: "#/components/schemas/Texts" }
                columns: { $ref: "#/components/schemas/Texts" }
              additionalProperties: { type: string }
      responses:
        "200": { $ref: "#/components/responses/Rows" }
        default: { $ref: "#/components/responses/Error" }
  /v1/barrier:
    get:
      operationId: barrier
      summary: A version that covers every commit visible before the request
      parameters:
        - $ref: "#/components/parameters/Watchd-Caller"
        - $ref: "#/components/parameters/timeout"
      responses:
        "200":
          description: A copy that has reached this version is as fresh as the request.
          content:
            application/json:
              schema:
                type: object
                required: [version]
                properties: { version: { $ref: "#/components/schemas/Version" } }
        default: { $ref: "#/components/responses/Error" }
  /v1/status:
    get:
      operationId: status
      summary: What `watchd status --json` prints
      description: The fields that are listed here stay. What is inside their objects may change in any release.
      responses:
        "200":
          description: The leading coordinator's account.
          content:
            application/json:
              schema:
                type: object
                required: [healthy, problems, leader, coordinators, source, nodes, tables, groups, sinks, resyncs]
                properties:
                  healthy: { type: boolean }
                  problems: { $ref: "#/components/schemas/Objects" }
                  leader: { type: string }
                  source: { type: object }
                  coordinators: { $ref: "#/components/schemas/Objects" }
                  nodes: { $ref: "#/components/schemas/Objects" }
                  tables: { $ref: "#/components/schemas/Objects" }
                  groups: { $ref: "#/components/schemas/Objects" }
                  sinks: { $ref: "#/components/schemas/Objects" }
                  resyncs: { $ref: "#/components/schemas/Objects" }
        default: { $ref: "#/components/responses/Error" }
components:
  securitySchemes:
    token: { type: http, scheme: bearer }
  parameters:
    table:
      name: table
      in: query
      required: true
      description: Spelled as in SQL.
      schema: { type: string }
    from:
      name: from
      in: query
      description: Only keys from this one on. One value, or a JSON array of values for the leading key columns.
      schema: { type: string }
    to:
      name: to
      in: query
      description: Only keys below this one.
      schema: { type: string }
    prefix:
      name: prefix
      in: query
      description: >-
        Only keys whose leading columns have these values. Those columns must have the same names in every table.
      schema: { type: string }
    where:
      name: where
      in: query
      description: >-
        Only rows with `COLUMN=VALUE`. Conditions on different columns must all hold, and those on one column are
        alternatives. All that follows the `=` is the value, which compares as a key does. A column is its exact
        name, or is in SQL's double quotes. `TABLE.COLUMN` means one table's, and a plain name every table's.
        Each table takes conditions on 32 columns, with 1,000 values and 128 KiB in all.
      schema: { $ref: "#/components/schemas/Texts" }
      example: [tenant_id=42, users.role=admin]
    where-null:
      name: where-null
      in: query
      description: Only rows in which this column is NULL, or has a value that `where` gives it. It is named as in `where`.
      schema: { $ref: "#/components/schemas/Texts" }
    columns:
      name: columns
      in: query
      description: >-
        Only these columns, and the key's. Each item is a list with commas, of columns named as in `where`.
        A table of which no column is named keeps them all.
      schema: { $ref: "#/components/schemas/Texts" }
      example: ["email,name"]
    text:
      name: text
      in: query
      description: Give each value as PostgreSQL's text, not as a typed JSON value.
      schema: { type: boolean, default: false }
    fresh:
      name: fresh
      in: query
      description: >-
        `linearizable` sees every commit that was visible when the request came. A duration such as `2s`
        sees those from that long before. A version sees at least that one. `any` is consistent, and may be old.
        A log position such as `0/16B3748@1769851800.250000` sees the commit after which it was taken.
      schema: { type: string, default: linearizable }
    Watchd-Caller:
      name: Watchd-Caller
      in: header
      description: Any random text. After a barrier, the watches that gave the same text get a progress at once.
      schema: { type: string }
    timeout:
      name: timeout
      in: query
      description: How long to wait through failover or seeding with no headway. At most `10m`.
      schema: { type: string, default: 30s }
  headers:
    Version:
      required: true
      description: The source held exactly this at that version.
      schema: { $ref: "#/components/schemas/Version" }
  responses:
    Rows:
      description: For each key in its order, the row, or null if there is none that meets the conditions.
      headers: { Watchd-Version: { $ref: "#/components/headers/Version" } }
      content:
        application/json:
          schema:
            type: object
            required: [version, rows]
            properties:
              version: { $ref: "#/components/schemas/Version" }
              rows:
                type: array
                items: { oneOf: [{ $ref: "#/components/schemas/Row" }, { type: "null" }] }
    Error:
      description: Why there is no answer.
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties: { error: { $ref: "#/components/schemas/Error" } }
  schemas:
    Error:
      type: object
      required: [code, message]
      properties:
        code:
          type: string
          description: >-
            One of invalid, unauthenticated, forbidden, no_table, no_row, no_route, other_history, beyond_horizon,
            limit and unavailable. More may be added: go by the HTTP status then.
        message: { type: string }
    Objects: { type: array, items: { type: object } }
    Texts: { type: array, items: { type: string } }
    Version:
      type: string
      description: A history and a position, in hex. Versions are ordered within one history only.
      pattern: "^[0-9a-f]+-[0-9a-f]{16}$"
    Row:
      type: object
      description: Values by column name. Numbers keep every digit.
    Line:
      type: object
      required: [type]
      properties:
        type: { type: string }
        table: { type: string }
        key: { $ref: "#/components/schemas/Texts" }
        row: { $ref: "#/components/schemas/Row" }
        old: { $ref: "#/components/schemas/Row" }
        drop: { $ref: "#/components/schemas/Texts" }
        rename: { type: object, additionalProperties: { type: string } }
        add: { $ref: "#/components/schemas/Row" }
        missed:
          description: The events that do not come. With `updates`, every insert does.
          enum: [nothing, updates, anything]
        version: { $ref: "#/components/schemas/Version" }
        ordinal: { type: integer }
        xid: { type: integer }
        time: { type: string, format: date-time }
        cursor: { type: string }
        reason: { type: string }
        detail: { type: string }
        columns:
          type: array
          items:
            type: object
            required: [name, type]
            properties: { name: { type: string }, type: { type: string } }
        key_columns: { $ref: "#/components/schemas/Texts" }
        error: { $ref: "#/components/schemas/Error" }
      oneOf:
        - description: Replace your copy of the table with the rows that follow.
          properties: { type: { const: resync } }
          required: [table, reason]
        - description: The table's columns. Earlier rows are null in new ones, unless an alter has just said otherwise.
          properties: { type: { const: schema } }
          required: [table, columns, key_columns]
        - description: A row of a snapshot, or one that a repair inserts or replaces.
          properties: { type: { const: row } }
          required: [table, key, row]
        - properties: { type: { const: snapshot_end } }
          required: [table]
        - properties: { type: { enum: [insert, update] } }
          required: [table, key, row, version, ordinal, xid, time]
        - properties: { type: { const: delete } }
          required: [table, key, version, ordinal, xid, time]
        - description: A row that a repair deletes, if you hold it. It is no event.
          properties: { type: { const: delete } }
          required: [table, key]
          not: { required: [version] }
        - description: For every row that you hold, drop, rename all at once, and add. A schema follows.
          properties: { type: { const: alter } }
          required: [table, drop, rename, add, version]
        - description: The rows, and the deletes with no version, up to the next progress mend your copy.
          properties: { type: { const: repair } }
          required: [table, reason, detail, missed]
        - properties: { type: { const: truncate } }
          required: [table, version, ordinal, xid, time]
        - description: All that was asked for now equals the source at this version.
          properties: { type: { const: progress } }
          required: [version, cursor]
        - description: >-
            After 2 seconds with nothing to say. It proves the connection, and no freshness.
            One with a `detail` says that the watch has begun to wait for a table, and why.
          properties: { type: { const: heartbeat } }
        - description: Why the stream is about to be broken off.
          properties: { type: { const: error } }
          required: [error]
        - description: A type that a later release has added. Ignore it.
          properties:
            type:
              not:
                enum:
                  [resync, schema, row, snapshot_end, insert, update, delete, truncate, alter, repair, progress,
                   heartbeat, error]
