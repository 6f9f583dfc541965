site_name: daskdim
site_description: Projections, outlier scores and clusters for gridded archives of any size, on xarray and Dask

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - index.md
  - Tutorial: tutorial.md
  - How to:
      - Imagery: imagery.md
      - Rasters: rasters.md
      - Climate fields: climate.md
      - Layouts, attributes and weights: data.md
      - Gaps, wild values and groups: gaps.md
      - Projections: projections.md
      - Finding anomalies: anomalies.md
      - Choosing a metric and an order: choosing.md
      - Clustering: clustering.md
      - Plots: plots.md
      - scikit-learn: scikit-learn.md
      - Dask clusters: dask-clusters.md
      - Streams: streams.md
  - Background:
      - Method:
          - method.md
          - Projections: method-projections.md
          - Neighbour search: method-search.md
          - Distances: method-distances.md
      - Evidence:
          - evidence.md
          - Projections: evidence-projections.md
          - Distances: evidence-distances.md
      - Speed: speed.md
      - Limits: limits.md
      - Architecture: architecture.md
  - Reference:
      - API: api.md
      - Command line: command-line.md
      - Model format: model-format.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
