module authz

go 1.24.0

require (
	watchd v0.0.0
	watchd/group v0.0.0
)

require (
	connectrpc.com/connect v1.19.2 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

replace (
	watchd => ../../sdk/go
	watchd/group => ../../sdk/go/group
)
