# MARBLE's scenario 2 on public data (TCGA Research Network).
caveat: Images and alterations are real. TCGA has exomes, so the panel versions are simulated.
source: [TCGA]
get: >-
  Put diagnostic slides from https://portal.gdc.cancer.gov in tcga_pancancer/slides/. Unpack their
  PanCancer Atlas studies from https://www.cbioportal.org/datasets, one for each cancer type, side
  by side in tcga_pancancer/study/. List the slides in tcga_pancancer/slides.csv, with the columns
  slide_id, patient_id, sample_id and cancer_type (TCGA's study code).
table: slides.csv
columns: {slide: slide_id, patient: patient_id, sample: sample_id, stratum: cancer_type}
slides: slides/
features: {hipt: {path: hipt.npz, trained_on: [TCGA]}}
genomics: study/
split:
  kind: panel_shift
  pretrain: [IMPACT341, IMPACT410]
  train: [IMPACT468]
  new: IMPACT505
  val: 633
  test: 633
  k: [100, 1000]
  draws: 5
  # For samples that the study gives no panel: the MARBLE paper's patients on each.
  simulated_panels: {IMPACT341: 1387, IMPACT410: 5238, IMPACT468: 17632, IMPACT505: 16043}
