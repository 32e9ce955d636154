# Makes internal/pb: run `buf generate` in this folder. It has only the messages that a member uses.
version: v2
managed:
  enabled: true
  override:
    - file_option: go_package
      value: watchd/group/internal/pb
plugins:
  - local: [go, run, google.golang.org/protobuf/cmd/protoc-gen-go]
    out: .
    opt: module=watchd/group
inputs:
  - directory: ../../../proto
    types:
      - watchd.v1.ClusterService.WatchTopology
      - watchd.v1.CoordinatorService.OpenSession
      - watchd.v1.CoordinatorService.Renew
      - watchd.v1.CoordinatorService.CloseSession
      - watchd.v1.CoordinatorService.WatchGroup
      - watchd.v1.CoordinatorService.Handoff
    exclude_types:
      - watchd.v1.Attachment
      - watchd.v1.Cause
      - watchd.v1.Index
      - watchd.v1.Layout
      - watchd.v1.NodeReport
      - watchd.v1.NodeRole
      - watchd.v1.Range
      - watchd.v1.Reader
      - watchd.v1.RefusedTable
      - watchd.v1.SinkRole
      - watchd.v1.Source
      - watchd.v1.TopologyChange
      - watchd.v1.Unobserved
