# Builds each recipe on a runner with no GPU, then verifies its plan on a GPU, with no torch.
# A pull request is compared with its base, and never reaches the GPU runner.
# Copy this to .github/workflows/, keep your recipes in recipes/, and fill in TRTBUILD_SOURCE.
name: plans

on:
  push:
    branches: [main]
  pull_request:
    types: [opened, synchronize, reopened, labeled]
  workflow_dispatch:

permissions:
  contents: read

env:
  # Where pip finds trtbuild: a git URL or a wheel's. It is written here, since a pull request
  # from a fork gets no repository variables.
  TRTBUILD_SOURCE: git+https://HOST/trtbuild@COMMIT
  TRTBUILD_CACHE_DIR: .trtbuild-cache
  TRTBUILD_CACHE_SIZE: 2GiB

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      recipes: ${{ steps.list.outputs.recipes }}
    steps:
      - uses: actions/checkout@v5
        with: {lfs: true}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: pip install "trtbuild @ $TRTBUILD_SOURCE"
      - run: trtbuild build recipes/*.yaml --check
      - id: list
        run: |
          recipes=$(trtbuild build recipes/*.yaml --list --json)
          echo "recipes=$recipes" >> "$GITHUB_OUTPUT"

  build:
    needs: list
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.list.outputs.recipes) }}
    env:
      RECIPE: ${{ matrix.recipe }}
      NAME: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@v5
        with: {lfs: true}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: pip install "trtbuild[rtx,torch] @ $TRTBUILD_SOURCE"
      - uses: actions/cache@v4
        with:
          path: .trtbuild-cache
          key: trtbuild/${{ matrix.name }}/${{ github.sha }}
          restore-keys: trtbuild/${{ matrix.name }}/
      - run: >-
          trtbuild build "$RECIPE" --only "$NAME"
          --markdown "$GITHUB_STEP_SUMMARY" --report build/report.html
      - if: github.event_name == 'pull_request'
        uses: actions/checkout@v5
        with: {lfs: true, ref: "${{ github.base_ref }}", path: base}
      - if: github.event_name == 'pull_request'
        env:
          DRIFT: ${{ contains(github.event.pull_request.labels.*.name, 'accept-drift') && 'yes' || '' }}
        run: |
          # A recipe that is new has nothing to be compared with.
          trtbuild build "base/$RECIPE" --list | grep -qxF "$NAME" || exit 0
          trtbuild build "base/$RECIPE" --only "$NAME" --out base/build
          trtbuild compare "base/build/$NAME.json" "build/$NAME.json" ${DRIFT:+--accept-drift} \
            --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: build-${{ matrix.name }}
          path: build/

  verify:
    needs: [list, build]
    # One build that failed does not keep the others from being verified.
    if: ${{ !cancelled() && needs.list.result == 'success' && github.event_name != 'pull_request' }}
    runs-on: [self-hosted, linux]  # add your GPU runners' label
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.list.outputs.recipes) }}
    env:
      NAME: ${{ matrix.name }}
    steps:
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: pip install "trtbuild[rtx] @ $TRTBUILD_SOURCE"
      - run: rm -rf build checks  # a self-hosted runner keeps its folder
      - uses: actions/download-artifact@v5
        with:
          name: build-${{ matrix.name }}
          path: build/
      - run: >-
          trtbuild verify "build/$NAME.json"
          --markdown "$GITHUB_STEP_SUMMARY" --junit checks/junit.xml --report checks/report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: checks-${{ matrix.name }}
          path: checks/
