package sqltext

import (
	"regexp"
	"strings"
)

const identifierPattern = `\s*("(?:[^"\x00]|"")+"|[A-Za-z_[:^ascii:]][\w$[:^ascii:]]*)\s*`

var tablePattern = regexp.MustCompile(`^(?:` + identifierPattern + `\.)?` + identifierPattern + `$`)

// Quote makes an identifier of any name.
func Quote(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }

// QuoteTable gives one text for all of SQL's spellings of a table, or "" if name is not one.
func QuoteTable(name string) string {
	parts := tablePattern.FindStringSubmatch(name)
	if parts == nil {
		return ""
	}
	if parts[1] == "" {
		parts[1] = "public"
	}
	return quoteIdentifier(parts[1]) + "." + quoteIdentifier(parts[2])
}

// quoteIdentifier folds only ASCII letters, as PostgreSQL does in a UTF-8 database.
func quoteIdentifier(identifier string) string {
	if identifier[0] == '"' {
		return identifier
	}
	return Quote(strings.Map(func(letter rune) rune {
		if 'A' <= letter && letter <= 'Z' {
			return letter + 'a' - 'A'
		}
		return letter
	}, identifier))
}
