// Package group shares tables among processes by key range, so that each key has one owner.
//
// [Join] makes this process a member. [Read] answers for a key that it owns, with a version and an
// epoch. No two members own a key at once, and its owners' answers never go back in version when it
// changes hands. [Group.Forward] takes each HTTP request to its key's owner.
//
// Members that are written in other languages can be in the same group.
package group
