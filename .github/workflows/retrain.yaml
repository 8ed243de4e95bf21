# Retrains every week, and promotes the new model only if it beats the champion.
# docs/cluster.md lists the variables and secrets. Without KF_PIPELINES_ENDPOINT nothing runs.
name: Retrain
on:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:
    inputs:
      preset:
        description: A preset's name or file, instead of MELAFLOW_PRESET
      settings:
        description: NAME=VALUE settings, separated by semicolons, applied after MELAFLOW_SETTINGS
concurrency: retrain
permissions:
  contents: read
jobs:
  image:
    if: vars.KF_PIPELINES_ENDPOINT != ''
    # This runner must have Docker, and reach the registry.
    runs-on: ${{ vars.MELAFLOW_BUILD_RUNNER || 'ubuntu-latest' }}
    env:
      REGISTRY: ${{ vars.MELAFLOW_REGISTRY || 'ghcr.io' }}
    permissions:
      contents: read
      packages: write
    outputs:
      image: ${{ steps.image.outputs.image }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      # GitHub's token goes only to GitHub's registry.
      - if: env.REGISTRY == 'ghcr.io' && vars.MELAFLOW_REGISTRY_USERNAME == ''
        uses: docker/login-action@v4
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      # The user name is a variable: GitHub drops a job's output if it contains a secret.
      - if: vars.MELAFLOW_REGISTRY_USERNAME != ''
        uses: docker/login-action@v4
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ vars.MELAFLOW_REGISTRY_USERNAME }}
          password: ${{ secrets.MELAFLOW_REGISTRY_PASSWORD }}
      # A rebuild of the same code would get another digest, miss KFP's cache and train again. So the
      # tag is a hash of what goes into the image, and a tag that exists is not built twice.
      - name: Build the image if its code has changed
        id: image
        env:
          IMAGE_NAME: ${{ vars.MELAFLOW_IMAGE_NAME || github.repository }}
          WEIGHTS: ${{ vars.MELAFLOW_WEIGHTS }}
          TORCH_INDEX_URL: ${{ vars.MELAFLOW_TORCH_INDEX_URL }}
          BASE_IMAGE: ${{ vars.MELAFLOW_BASE_IMAGE }}
        run: |
          repository="$REGISTRY/${IMAGE_NAME,,}"
          code=$(git ls-tree HEAD components constraints.txt docker/Dockerfile pipelines pyproject.toml src)
          tag="$repository:$(echo "$code $WEIGHTS $TORCH_INDEX_URL $BASE_IMAGE" | sha256sum | cut -c 1-20)"
          if ! docker buildx imagetools inspect "$tag" > /dev/null; then
            docker build --file docker/Dockerfile --build-arg WEIGHTS --build-arg TORCH_INDEX_URL \
              ${BASE_IMAGE:+"--build-arg=BASE_IMAGE"} --tag "$tag" .
            docker push "$tag"
          fi
          digest=$(docker buildx imagetools inspect "$tag" --format '{{json .Manifest}}' | jq -r .digest)
          echo "image=$repository@$digest" >> "$GITHUB_OUTPUT"

  retrain:
    needs: image
    # This runner must reach KFP and MinIO, so it is usually your own, inside the cluster. For a
    # multi-user KFP, its pod sets KF_PIPELINES_SA_TOKEN_PATH to a projected token, which the
    # kubelet renews.
    runs-on: ${{ vars.MELAFLOW_RUNNER || 'self-hosted' }}
    timeout-minutes: 1440
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pip install --constraint constraints.txt .
      - name: Submit, and wait for the decision
        env:
          IMAGE: ${{ needs.image.outputs.image }}
          PRESET: ${{ inputs.preset || vars.MELAFLOW_PRESET || 'full' }}
          SETTINGS: ${{ vars.MELAFLOW_SETTINGS }};${{ inputs.settings }}
          MELAFLOW_STORE: ${{ vars.MELAFLOW_STORE }}
          KF_PIPELINES_ENDPOINT: ${{ vars.KF_PIPELINES_ENDPOINT }}
          KF_PIPELINES_NAMESPACE: ${{ vars.KF_PIPELINES_NAMESPACE }}
          MINIO_ENDPOINT: ${{ vars.MINIO_ENDPOINT }}
          MINIO_ACCESS_KEY: ${{ secrets.MINIO_ACCESS_KEY }}
          MINIO_SECRET_KEY: ${{ secrets.MINIO_SECRET_KEY }}
        run: |
          settings=(-p promote=true)
          while read -r setting; do
            if [ -n "$setting" ]; then settings+=(-p "$setting"); fi
          done < <(tr ';\r' '\n' <<< "$SETTINGS")
          melaflow submit --image "$IMAGE" --preset "$PRESET" "${settings[@]}" \
            --wait --summary "$GITHUB_STEP_SUMMARY"
