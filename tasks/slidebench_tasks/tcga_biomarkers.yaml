# The ELF paper's 28 genes, each fitted within each of its 13 cancer types.
caveat: >-
  These are all pairs of gene and cancer type with five altered patients, not the ELF paper's 74,
  whose list was not available. The mean cannot be compared with the paper's.
source: [TCGA]
get: >-
  Put diagnostic slides from https://portal.gdc.cancer.gov in tcga_pancancer/slides/. Unpack their
  PanCancer Atlas studies from https://www.cbioportal.org/datasets, one for each cancer type, side
  by side in tcga_pancancer/study/. List the slides in tcga_pancancer/slides.csv, with the columns
  slide_id, patient_id, sample_id and cancer_type (TCGA's study code).
table: slides.csv
columns: {slide: slide_id, patient: patient_id, sample: sample_id}
where:
  cancer_type: [BLCA, BRCA, COAD, READ, COADREAD, ESCA, LGG, GBM, LIHC, LUAD, LUSC, OV, PAAD, PRAD,
                SKCM, THCA, UCEC]
recode:
  cancer_type: {COAD: CRC, READ: CRC, COADREAD: CRC, LGG: LGG/GBM, GBM: LGG/GBM,
                LUAD: LUAD/LUSC, LUSC: LUAD/LUSC}
slides: slides/
features: {hipt: {path: hipt.npz, trained_on: [TCGA]}}
genomics: study/
by: cancer_type
targets: [
  {gene: AKT1}, {gene: ATM}, {gene: BARD1}, {gene: BRAF}, {gene: BRCA1}, {gene: BRCA2},
  {gene: CCND1}, {gene: CDK4}, {gene: CHEK2}, {gene: EGFR}, {gene: ERBB2}, {gene: ESR1},
  {gene: FGFR2}, {gene: FGFR3}, {gene: IDH1}, {gene: KIT}, {gene: KRAS}, {gene: MET},
  {gene: MLH1}, {gene: NBN}, {gene: NRAS}, {gene: PIK3CA}, {gene: POLE}, {gene: PTEN},
  {gene: ROS1}, {gene: TP53}, {gene: TSC1}, {gene: TSC2},
]
min_positives: 5
metric: auroc
split: {kind: kfold, folds: 5}
