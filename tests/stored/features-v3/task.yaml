columns:
  patient: patient
  slide: slide
slides: slides
split:
  folds: 2
synthetic: true
table: labels.csv
targets:
- column: label
  kind: binary
masks: {path: masks, others: detect}
