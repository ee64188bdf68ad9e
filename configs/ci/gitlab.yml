# Builds every recipe on a runner with no GPU, then verifies the plans on a GPU, with no torch.
# Copy this to .gitlab-ci.yml, keep your recipes in recipes/, and set the CI/CD variable
# TRTBUILD_SOURCE to where pip finds trtbuild: git+https://HOST/trtbuild@COMMIT, or a wheel's URL.
default:
  image: python:3.12

stages: [build, verify]

variables:
  TRTBUILD_CACHE_DIR: .trtbuild-cache
  TRTBUILD_CACHE_SIZE: 5GiB

build:
  stage: build
  cache:
    key: trtbuild
    paths: [.trtbuild-cache]
    when: always
  script:
    - pip install "trtbuild[rtx,torch] @ $TRTBUILD_SOURCE"
    - trtbuild build recipes/*.yaml --check
    - trtbuild build recipes/*.yaml -j 2 --junit build/junit.xml --report build/report.html
  artifacts:
    when: always
    paths: [build/]
    reports: {junit: build/junit.xml}

verify:
  stage: verify
  tags: [gpu]
  variables:
    GIT_STRATEGY: empty  # the output folder is all that this needs
  script:
    - pip install "trtbuild[rtx] @ $TRTBUILD_SOURCE"
    - trtbuild verify build/*.json --junit checks/junit.xml --report checks/report.html
  artifacts:
    when: always
    paths: [checks/]
    reports: {junit: checks/junit.xml}
