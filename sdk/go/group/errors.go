package group

import (
	"errors"
	"fmt"
	"net/http"

	"watchd"
)

// What only a group's read can fail with. The rest are those of package watchd.
var (
	// ErrNotOwner means that another member has the key. A [NotOwnerError] says which.
	ErrNotOwner = errors.New("watchd: this member does not own the key")
	// ErrLeaseLapsed means that the member has lost the coordinators, and so cannot know who owns the
	// key. Deny, or try again: it joins again by itself.
	ErrLeaseLapsed = errors.New("watchd: this member's lease has lapsed")
)

// NotOwnerError matches [ErrNotOwner]. Send the request to Owner, or try again if that is empty.
type NotOwnerError struct {
	// Owner is the address that the key's owner advertises.
	Owner string
}

// Error names the owner.
func (e *NotOwnerError) Error() string {
	if e.Owner == "" {
		return ErrNotOwner.Error()
	}
	return fmt.Sprintf("%v: ask %s", ErrNotOwner, e.Owner)
}

// Is reports whether target is [ErrNotOwner].
func (e *NotOwnerError) Is(target error) bool { return target == ErrNotOwner }

// StatusOf gives the HTTP status for a read's error. [Group.Forward] tries again after its 421.
func StatusOf(err error) int {
	switch {
	case errors.Is(err, ErrNotOwner):
		return http.StatusMisdirectedRequest
	case errors.Is(err, ErrLeaseLapsed), errors.Is(err, watchd.ErrStale), errors.Is(err, watchd.ErrUnavailable):
		return http.StatusServiceUnavailable
	case errors.Is(err, watchd.ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, watchd.ErrNoRow):
		return http.StatusNotFound
	}
	return http.StatusInternalServerError
}

func invalid(format string, arguments ...any) error {
	return fmt.Errorf("%w: %s", watchd.ErrInvalid, fmt.Sprintf(format, arguments...))
}
