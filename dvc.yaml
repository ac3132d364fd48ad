stages:
  cbmflow:
    cmd: cbmflow run
    always_changed: true
    params:
    - params.yaml:
    outs:
    - snapshot:
        persist: true
    - ledger.json:
        persist: true
    - concepts/raw.json:
        persist: true
    - concepts/filtered.json:
        persist: true
    metrics:
    - metrics.json:
        cache: false
        persist: true
