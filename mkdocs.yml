site_name: Perdure
site_description: Durable execution for Python
strict: true
use_directory_urls: false
hooks: [tools/lib/manual/hooks.py]
extra_css: [site.css]
watch: [README.md, sdk/perdure]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - navigation.top
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-.,:()`]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [sdk]
          options:
            extensions: [dataclasses, tools/lib/manual/api.py]
            docstring_style: null
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            overloads_only: true
            separate_signature: true
            show_attribute_values: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

# The hook makes the pages under repository/ from files outside docs/.
nav:
  - Home:
      - index.md
      - Overview: repository/README.md
      - repository/CHANGELOG.md
  - Start:
      - start/install.md
      - start/tutorial.md
      - start/concepts.md
      - start/examples.md
      - start/equivalents.md
  - Guide:
      - guide/handlers.md
      - guide/workflows.md
      - guide/pipelines.md
      - guide/failures.md
      - guide/waiting.md
      - guide/clients.md
      - guide/testing.md
      - guide/schedules.md
      - guide/keys.md
      - guide/calls.md
      - guide/entities.md
      - guide/transactions.md
      - guide/streams.md
      - guide/blobs.md
      - guide/agents.md
      - guide/http.md
      - guide/webhooks.md
  - Operate:
      - operate/running.md
      - operate/dashboard.md
      - operate/control.md
      - operate/deploying.md
      - operate/queues.md
      - operate/processes.md
      - operate/policies.md
      - operate/access.md
      - operate/encryption.md
      - operate/operations.md
  - Reference:
      - Python:
          - reference/python.md
          - reference/python/app.md
          - reference/python/workflow.md
          - reference/python/pipeline.md
          - reference/python/worker.md
          - reference/python/client.md
          - reference/python/resources.md
          - reference/python/views.md
          - reference/python/errors.md
          - reference/python/testing.md
          - reference/python/agents.md
      - reference/cli.md
      - reference/settings.md
      - reference/files.md
      - reference/limits.md
      - reference/guarantees.md
      - reference/performance.md
      - Other languages:
          - Go: repository/sdk/go/README.md
          - Node: repository/sdk/node/README.md
          - reference/protocol.md
          - reference/conformance.md
  - Develop:
      - develop/architecture.md
      - develop/contributing.md
