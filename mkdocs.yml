site_name: nnunet-mmmsca
docs_dir: build/manual # `make docs` copies the pages there, so that their links also work in the repository.
site_dir: build/site
theme: readthedocs
strict: true
validation: { anchors: warn, omitted_files: warn, unrecognized_links: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: { show_source: false, show_root_toc_entry: false, heading_level: 2 }
nav:
  - README.md
  - docs/tutorial.md
  - Tasks:
      - dataset_conversion/README.md
      - docs/preparing-scans.md
      - docs/study.md
      - docs/own-trainer.md
      - docs/cluster.md
      - docs/predict.md
      - docs/sharing-models.md
      - docs/scarce-data.md
      - docs/paper.md
      - docs/troubleshooting.md
  - Reference:
      - docs/training.md
      - docs/network.md
      - docs/scores.md
      - docs/report.md
      - docs/python.md
      - results/README.md
      - docs/development.md
      - CONTRIBUTING.md
      - CHANGELOG.md
