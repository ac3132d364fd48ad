seed: 0
runner: local
data:
  path:
  val: 0.15
  test: 0.15
  copies: similar
concepts:
  file:
  domain:
  samples: 2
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
  model: open_clip:ViT-B-32/openai
teacher:
  model: open_clip:ViT-B-32/openai
  template: '{}'
layer:
  steps: 200
  enough_agreement: 0.85
head:
  nec: 10
  alpha: 0.99
audit:
  examples: 4
  lime_samples: 160
registry:
  name: cbmflow
