package watchd

import (
	"errors"
	"fmt"
)

// What went wrong, by what the caller can do about it. Test for these with [errors.Is].
var (
	// ErrInvalid means that the request is wrong as it stands. Mend it as the text says.
	ErrInvalid = errors.New("watchd: invalid request")
	// ErrDenied means that the token is missing or wrong, or does not grant this. Mend [Config.Token].
	ErrDenied = errors.New("watchd: denied")
	// ErrTable means that the table is not published, or cannot be watched as it is.
	// Mend its name, or run the SQL in the text.
	ErrTable = errors.New("watchd: the table cannot be watched")
	// ErrUnavailable means that no node, or no source, made headway in time. Try again later.
	ErrUnavailable = errors.New("watchd: unavailable")
	// ErrStale means that a read could not be proved as fresh as it asked. Deny, or try again later.
	// A [StaleError] says why.
	ErrStale = errors.New("watchd: the read cannot be proved fresh")
	// ErrNotSelected means that a key or a value is, or may be, outside the selection. Nothing is known
	// of its rows: ask a view that selects it.
	ErrNotSelected = errors.New("watchd: the key is not known to be in the selection")
	// ErrNoRow means that the source had no row with the key, at the answer's version. That is an answer.
	ErrNoRow = errors.New("watchd: no such row")
	// ErrRow means that a row that the answer would include does not fit its type. Mend the row or the
	// type. A [RowError] names the row.
	ErrRow = errors.New("watchd: a row does not fit its type")
)

// RowError is a row that could not be decoded. It matches [ErrRow], and its Cause.
type RowError struct {
	// Table has its schema in front.
	Table string
	// Key is PostgreSQL's text of each key column.
	Key []string
	// Cause names the column or the field.
	Cause error
}

// Error gives the table, the key and the cause.
func (e *RowError) Error() string {
	return fmt.Sprintf("%v: %s %q: %v", ErrRow, e.Table, e.Key, e.Cause)
}

// Is reports whether target is [ErrRow].
func (e *RowError) Is(target error) bool { return target == ErrRow }

// Unwrap returns the cause.
func (e *RowError) Unwrap() error { return e.Cause }

// refusal is an error as the server words it.
type refusal struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (r refusal) err() error {
	kind := ErrUnavailable
	switch r.Code {
	case "invalid", "no_route", "other_history", "beyond_horizon":
		kind = ErrInvalid
	case "unauthenticated", "forbidden":
		kind = ErrDenied
	case "no_table":
		kind = ErrTable
	}
	return fmt.Errorf("%w: %s", kind, r.Message)
}

// StaleReason is what kept a read from being proved fresh. More may be added. Compare it with
// the constants: their text is for people, and may change.
type StaleReason string

// The reasons for a [StaleError].
const (
	// NoBarrier means that the cluster did not say how far the source has come.
	NoBarrier StaleReason = "no barrier came back from PostgreSQL"
	// Behind means that the copy did not reach the version that the read needs.
	Behind StaleReason = "the copy is behind"
	// OtherHistory means that the version given to [AtLeast] will never come. Take a new barrier.
	OtherHistory StaleReason = "the version is from an earlier history"
	// Closed means that the view is no longer kept up.
	Closed StaleReason = "the view is closed"
)

// StaleError is why a read has no answer. It matches [ErrStale], and its Cause.
type StaleError struct {
	// Reason is what the read lacked.
	Reason StaleReason
	// Held is the version of the copy.
	Held Version
	// Cause is the trouble behind the reason, as far as it is known. It may be nil.
	Cause error
}

// Error gives the reason, the version and the cause.
func (e *StaleError) Error() string {
	text := fmt.Sprintf("%v: %s, at version %v", ErrStale, e.Reason, e.Held)
	if e.Cause != nil {
		text += ": " + e.Cause.Error()
	}
	return text
}

// Is reports whether target is [ErrStale].
func (e *StaleError) Is(target error) bool { return target == ErrStale }

// Unwrap returns the cause.
func (e *StaleError) Unwrap() error { return e.Cause }
