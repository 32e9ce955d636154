package watchd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"net/url"
	"slices"
	"time"

	"watchd/internal/backoff"
	"watchd/internal/sqltext"
)

// Selection is some tables, and which rows and columns of each. A bound is the text of leading key columns.
type Selection struct {
	// Tables are spelled as in SQL.
	Tables []string
	// From is inclusive, and To exclusive.
	From, To []string
	// Prefix keeps only the keys whose leading columns have these values. Those columns must have the
	// same names in every table.
	Prefix []string
	// Filters gives some of Tables their own conditions, columns and indexes.
	Filters map[string]Filter
	// Text gives each value as PostgreSQL's text, not as a typed JSON value.
	Text bool
	// Patch asks for an [Alter] or a [Repair] in place of a [Resync], where that can be done.
	// A [View] always asks.
	Patch bool
	// Old asks for [Signal.Old]. A node of a release without it refuses the watch.
	Old bool
}

// Tables selects all of each.
func Tables(names ...string) Selection { return Selection{Tables: names} }

// query needs a selection that has been resolved.
func (s Selection) query(after Cursor) url.Values {
	query := url.Values{"table": s.Tables, "text": {fmt.Sprint(s.Text)}}
	for name, bound := range map[string][]string{"from": s.From, "to": s.To, "prefix": s.Prefix} {
		if len(bound) > 0 {
			array, _ := json.Marshal(bound)
			query.Set(name, string(array))
		}
	}
	for name, isSet := range map[string]bool{"patch": s.Patch, "old": s.Old} {
		if isSet {
			query.Set(name, "true")
		}
	}
	for table, filter := range s.Filters {
		filter.addTo(query, table)
	}
	if after != "" {
		query.Set("after", string(after))
	}
	return query
}

// Watch gives the changes to selection strictly after a cursor, or from a snapshot if that is empty.
// A consumer that applies the signals in order holds, at each [Progress], exactly what the source
// held at that version. It connects again by itself, and no change is repeated or skipped.
//
// An [ErrUnavailable] comes after each [Config.Timeout] with no headway, and the loop may go on
// after it. Once the watch has begun, it waits in that way for a table that leaves the publication,
// and the error is an [ErrTable] too. Any other error is the last item.
func (c *Client) Watch(ctx context.Context, selection Selection, after Cursor) iter.Seq2[Signal, error] {
	selection, invalid := selection.resolve()
	return func(yield func(Signal, error) bool) {
		if invalid != nil {
			yield(Signal{}, invalid)
			return
		}
		headway := time.Now()
		for signal, err := range c.attempts(ctx, selection, after) {
			if errors.Is(err, ErrUnavailable) && time.Since(headway) < c.config.Timeout {
				continue
			}
			if !yield(signal, err) {
				return
			}
			headway = time.Now()
		}
	}
}

var (
	errStopped = errors.New("the consumer has stopped")
	errPassed  = fmt.Errorf("%w: the node's patch is for a copy that this one has passed", ErrUnavailable)
)

// attempts is Watch with the failure of every attempt, for a selection that has been resolved.
func (c *Client) attempts(ctx context.Context, selection Selection, after Cursor) iter.Seq2[Signal, error] {
	return func(yield func(Signal, error) bool) {
		place := place{cursor: after, changes: map[string]Signal{}, unproved: map[string]bool{}}
		retries := backoff.Cluster()
		var hasBegun, isStopped bool
		pass := func(signal Signal, waiting error) error {
			hasBegun = true
			if waiting == nil {
				if isNew, err := place.advance(signal); !isNew {
					return err
				}
			}
			if signal.Kind == Progress {
				retries = backoff.Cluster()
			}
			signal.selection = &selection
			if signal.Kind == Schema {
				filter := selection.Filters[sqltext.QuoteTable(signal.Table)]
				signal.conditions, signal.Indexes = filter.Where, slices.Clone(filter.Indexes)
				signal.selector = filter.selector
			}
			if isStopped = !yield(signal, waiting); isStopped {
				return errStopped
			}
			return nil
		}
		for {
			place.replaying = maps.Clone(place.unproved)
			err := c.connect(ctx, selection, place.cursor, pass)
			if hasBegun && errors.Is(err, ErrTable) {
				err = fmt.Errorf("%w: %w", ErrUnavailable, err)
			}
			if isStopped || !yield(Signal{}, err) || !errors.Is(err, ErrUnavailable) {
				return
			}
			if err := retries.Wait(ctx); err != nil {
				yield(Signal{}, err)
				return
			}
		}
	}
}

// connect follows one stream until it fails.
func (c *Client) connect(ctx context.Context, selection Selection, after Cursor, pass func(Signal, error) error) error {
	isAccepted := false
	err := c.call(ctx, "/v1/watch", selection.query(after), func(body io.Reader) error {
		isAccepted = true
		return readLines(body, pass)
	})
	// A node of an earlier release refuses the parameter, and its resyncs are as right as patches.
	if selection.Patch && !isAccepted && errors.Is(err, ErrInvalid) {
		selection.Patch = false
		return c.connect(ctx, selection, after, pass)
	}
	return err
}

// readLines never returns nil: a watch has no end. While the node waits for a table, pass gets the
// reason at each heartbeat, in place of a signal.
func readLines(body io.Reader, pass func(Signal, error) error) error {
	var waiting error
	for lines := json.NewDecoder(body); ; {
		var line struct {
			Signal
			Error *refusal `json:"error"`
		}
		switch err := lines.Decode(&line); {
		case err != nil:
			return fmt.Errorf("%w: the stream broke: %v", ErrUnavailable, err)
		case line.Error != nil:
			return line.Error.err()
		case line.Kind != "heartbeat":
			waiting = nil
		case line.Detail != "":
			waiting = fmt.Errorf("%w: %w: %s", ErrUnavailable, ErrTable, line.Detail)
			line.Signal = Signal{}
		case waiting != nil:
			line.Signal = Signal{}
		default:
			continue
		}
		if err := pass(line.Signal, waiting); err != nil {
			return err
		}
	}
}

// place is what the consumer has been given. A new connection sends again what came after the cursor.
type place struct {
	// cursor is empty if only snapshots can go on from here.
	cursor Cursor
	// changes has the position of each table's last change since its last resync.
	changes map[string]Signal
	// unproved has the tables that have had a change since the last progress.
	unproved map[string]bool
	// replaying has those whose last change this connection has not come to yet.
	replaying map[string]bool
	// reached is the newest version of which the consumer has seen anything.
	reached Version
	// isComplete says that the last signal was a progress.
	isComplete bool
}

// advance reports whether signal is new to the consumer. After an error the connection is of no use.
func (p *place) advance(signal Signal) (bool, error) {
	switch signal.Kind {
	case Resync:
		// The consumer drops its copy now, and another node might go on from the cursor with no resync.
		p.cursor = ""
		delete(p.changes, signal.Table)
		delete(p.unproved, signal.Table)
		delete(p.replaying, signal.Table)
	case Alter, Repair:
		// An alter cannot be applied twice, and another node may have another repair.
		p.cursor = ""
		if p.replaying[signal.Table] {
			return false, errPassed
		}
	case Insert, Update, Delete, Truncate:
		// A repair's delete is no event.
		if signal.Version == (Version{}) {
			break
		}
		last := p.changes[signal.Table]
		if signal.Version.precedes(last.Version) || (signal.Version == last.Version && signal.Ordinal < last.Ordinal) {
			return false, nil
		}
		delete(p.replaying, signal.Table)
		if signal.Version == last.Version && signal.Ordinal == last.Ordinal {
			return false, nil
		}
		p.changes[signal.Table] = Signal{Version: signal.Version, Ordinal: signal.Ordinal}
		p.unproved[signal.Table] = true
		if !signal.Version.precedes(p.reached) {
			p.reached = signal.Version
		}
	case Progress:
		if signal.Version.precedes(p.reached) || (p.isComplete && signal.Version == p.reached) {
			return false, nil
		}
		p.cursor, p.reached = signal.Cursor, signal.Version
		clear(p.unproved)
	}
	p.isComplete = signal.Kind == Progress
	return true, nil
}
