// Package watchd keeps copies of PostgreSQL tables that know when they are right.
//
// A [View] holds tables in memory. Each read says how fresh it must be, and gets either a value
// with its version or a [StaleError]. [Client.Watch] gives the signals behind that, for a copy of
// your own. Both survive lost nodes, lost connections and lost history.
//
// A [Filter] narrows a table to some rows and columns, and declares the indexes for [Rows.Find].
//
// It speaks to any node's HTTP API, and needs only the standard library. Cache groups are in
// watchd/group, which is a module of its own.
package watchd
