site_name: Oakum
site_description: Keeps long-running Python GPU programs answering.
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site also opens from the disk.
exclude_docs: /site/*.py
hooks: [docs/site/repository_links.py]
extra_css: [site/style.css]

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host. Pygments does the job at build time.
  navigation_depth: 2

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true, pygments_style: default}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # Read from the source, so that nothing has to be compiled.
            docstring_style: null
            extensions: [docs/site/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 90
            members_order: source
            merge_init_into_class: true
            overloads_only: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - install.md
  - Ways in:
      - guard.md
      - service.md
      - batching.md
      - Workers: workers.md
      - any-program.md
  - Topics:
      - idle.md
      - neighbours.md
      - shared-weights.md
      - Priorities, ids and logs: requests.md
      - production.md
      - http.md
      - ray.md
      - devices.md
      - memory.md
      - timeline.md
      - testing.md
  - Reference:
      - troubleshooting.md
      - settings.md
      - cli.md
      - events.md
      - api.md
      - c-api.md
  - Background:
      - platforms.md
      - performance.md
      - alternatives.md
      - architecture.md
