# The ops suite in four shards, each on a GPU of its own. docs/long-runs.md explains it.
apiVersion: batch/v1
kind: Job
metadata: {name: greenproof-shards}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 3
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: greenproof
          image: registry.example.com/greenproof:cuda130
          command: [bash, -c]
          # A pod is tried again only if its shard was cut off, and never for its verdict.
          args:
            - |
              shard=$((JOB_COMPLETION_INDEX + 1))
              out="$RESULTS/shard-$shard"
              greenproof run --suite ops --shard "$shard/4" --resume --out "$out"
              code=$?
              [[ $code == [14] && ! -e $out/unfinished ]]
          env: [{name: RESULTS, value: /results/run-17}] # a new folder for each run
          resources: {limits: {nvidia.com/gpu: 1}}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts: [{name: results, mountPath: /results}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: results, persistentVolumeClaim: {claimName: greenproof-results}} # ReadWriteMany
        - {name: tmp, emptyDir: {}}
