version: v2
clean: true
inputs:
  - directory: ../../proto
    paths:
      - ../../proto/perdure/v1/batch_service.proto
      - ../../proto/perdure/v1/blob_service.proto
      - ../../proto/perdure/v1/entity_service.proto
      - ../../proto/perdure/v1/run_service.proto
      - ../../proto/perdure/v1/stream_service.proto
      - ../../proto/perdure/v1/web_service.proto
      - ../../proto/perdure/v1/worker_service.proto
plugins:
  - local: protoc-gen-ts_proto
    out: src/generated
    strategy: all
    opt:
      - comments=false
      - importSuffix=.js
      - outputJsonMethods=false
      - outputServices=none
      - removeEnumPrefix=true
      - unrecognizedEnum=false
      - useExactTypes=false
      # In a plain object, a key such as __proto__ would not be ordinary.
      - useMapType=true
