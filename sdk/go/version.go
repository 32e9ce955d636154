package watchd

import (
	"fmt"
	"strconv"
	"strings"

	"watchd/internal/dial"
)

// Version is the source's state after some commit. Versions are ordered within one history only.
type Version struct {
	history, position uint64
}

// ParseVersion reads what [Version.String] writes.
func ParseVersion(text string) (Version, error) {
	before, after, _ := strings.Cut(dial.TrimSaved(text), "-")
	history, badHistory := strconv.ParseUint(before, 16, 64)
	position, badPosition := strconv.ParseUint(after, 16, 64)
	if badHistory != nil || badPosition != nil || len(after) != 16 {
		return Version{}, fmt.Errorf("%w: %q is not a version", ErrInvalid, text)
	}
	return Version{history, position}, nil
}

// Covers reports whether v is other, or a later version of the same history.
func (v Version) Covers(other Version) bool {
	return v.history == other.history && v.position >= other.position
}

// precedes reports whether v is earlier in the same history, or is of one that had ended before.
func (v Version) precedes(other Version) bool {
	return v.history < other.history || (v.history == other.history && v.position < other.position)
}

// String gives one shell-safe word, to store or to send to another service.
func (v Version) String() string { return fmt.Sprintf("%x-%016x", v.history, v.position) }

// MarshalText implements [encoding.TextMarshaler].
func (v Version) MarshalText() ([]byte, error) { return []byte(v.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (v *Version) UnmarshalText(text []byte) (err error) {
	*v, err = ParseVersion(string(text))
	return err
}
