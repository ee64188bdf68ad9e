# Builds every recipe on a runner with no GPU, then verifies the plans on a GPU, with no torch.
# Copy this to .gitlab-ci.yml, keep your recipes in recipes/, and set the CI/CD variable
# TRTBUILD_SOURCE to where pip finds trtbuild: git+https://HOST/trtbuild@COMMIT, or a wheel's URL.
#
# A job's artifacts may hold 1 GB on GitLab.com, and 100 MB on a self-managed instance by default.
# A build needs about twice the model's size. To stay below that, list several RECIPES patterns.
default:
  image: python:3.12

stages: [build, verify]

variables:
  TRTBUILD_CACHE_DIR: .trtbuild-cache
  TRTBUILD_CACHE_SIZE: 5GiB

build:
  stage: build
  parallel:
    matrix:
      - RECIPES: ["recipes/*.yaml"]  # one job and one artifact for each pattern
  cache:
    key: trtbuild-$CI_NODE_INDEX
    paths: [.trtbuild-cache]
    when: always
  script:
    - pip install "trtbuild[rtx,torch] @ $TRTBUILD_SOURCE"
    - trtbuild build $RECIPES --check
    - trtbuild build $RECIPES -j 2 --junit build/junit.xml --report "build/report-$CI_NODE_INDEX.html"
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
