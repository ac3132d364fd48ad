seed: 0
runner: local
data:
  path:
  inside:
  classes_from: auto
  ignore:
  literal: false
  folder:
  image:
  label:
  group:
  split:
  split_names:
  names:
  names_start:
  bit_depth:
  max_skipped: 0.2
  val: 0.15
  test: 0.15
  copies: similar
concepts:
  file:
  conceptnet:
  with_llm: false
  domain:
  labels:
  judge:
  judge_images: 48
  patterns: true
  samples: 2
  second_round: 0
llm:
  model:
  timeout: 60
  retries: 4
  concurrency: 8
filters:
  max_length: 30
  class_similarity: 0.85
  concept_similarity: 0.9
  presence: auto
  agreement: auto
backbone:
  model: open_clip:ViT-B-16-SigLIP/webli
  checkpoint:
  layer:
  pool: mean
  view: auto
  precision: auto
teacher:
  model: open_clip:ViT-B-16-SigLIP/webli
  second: auto
  precision: auto
  template:
  contrast: true
  min_gain: 0.01
layer:
  recipe: fast
  steps: 200
  enough_agreement: 0.85
head:
  rules: sensible
  nec: auto
  lam:
  alpha: 0.99
  refit: true
  class_weight: auto
unknown:
  share: 0.01
audit:
  examples: 6
  lime_samples: 256
  outlined: 32
  backgrounds: true
  controls: true
  photos: true
  remote_photos: false
  intended_use:
promotion:
  review: false
  margin: 0.01
  class_drop: 0.3
  relabelled: 0.2
  evidence_drop: 0.25
  min_images: 30
schedule:
  cron:
  timezone: UTC
  audit_data:
  audit_cron:
dask:
  address:
  workers: 2
  timeout: 120
registry:
  name: cbmflow
