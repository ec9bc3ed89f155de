version: v2
managed:
  enabled: true
  override:
    - file_option: go_package
      path: perdure/v1
      value: perdure/perdurev1
plugins:
  - local: [go, tool, -modfile=tools/go.mod, protoc-gen-go]
    out: .
    opt: module=perdure
  - local: [go, tool, -modfile=tools/go.mod, protoc-gen-go-grpc]
    out: .
    opt: module=perdure
