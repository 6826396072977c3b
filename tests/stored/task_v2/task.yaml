# Simulated. It has the keys that version 2 of the task file added: `identity` and `censored_time`.
synthetic: true
table: labels.csv
columns: {slide: slide, patient: patient}
identity: {ignore: [case_no], spellings: same}
slides: slides/
targets:
  - {name: os, kind: survival, time: days_to_death, event: vital_status, censored_time: days_to_last_follow_up}
split: {folds: 2}
