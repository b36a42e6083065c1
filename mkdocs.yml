site_name: torch_covshift
strict: true
use_directory_urls: false # so that the pages open from the disk
theme: readthedocs

validation:
  anchors: warn

markdown_extensions:
  - toc:
      toc_depth: 3
      slugify: !!python/name:markdown.extensions.toc.slugify_unicode # as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            show_root_heading: true
            members_order: source
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_source: false
            show_bases: false
