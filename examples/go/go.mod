module authz

go 1.24.0

require (
	watchd v0.0.0
	watchd/group v0.0.0
)

replace (
	watchd => ../../sdk/go
	watchd/group => ../../sdk/go/group
)
