fixed:
  type: skipstone
prompts:
  path:
    hint: a folder, s3://bucket/prefix or grpc://host:port
  schema:
    default: main
  threads:
    type: int
    default: 1
