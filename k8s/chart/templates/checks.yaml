{{- /* Refuses the combinations of values that the schema cannot describe. It renders nothing. */ -}}
{{- $isPooled := .Values.inferencePool.enabled }}
{{- if and (or .Values.ingress.enabled .Values.httpRoute.enabled) (or .Values.kustomize (not .Values.keys.secret)) }}
{{- fail "an Ingress or an HTTPRoute needs API keys, or anyone could use the models: set keys.secret" }}
{{- end }}
{{- if and .Values.ingress.enabled $isPooled }}
{{- fail "an Ingress cannot route to an InferencePool: use httpRoute" }}
{{- end }}
{{- $names := list }}
{{- $hasLearner := false }}
{{- $servedNames := list }}
{{- range $model := .Values.models }}
{{- $served := include "draftlane.servedName" $model }}
{{- if has $model.name $names }}
{{- fail (printf "two models have the name %s" $model.name) }}
{{- end }}
{{- if has $served $servedNames }}
{{- fail (printf "two models are served as %s: give one of them a servedName" $served) }}
{{- end }}
{{- $names = append $names $model.name }}
{{- $servedNames = append $servedNames $served }}
{{- if and $isPooled (not $model.endpointPicker) }}
{{- fail (printf "with inferencePool, the model %s needs an endpointPicker" $model.name) }}
{{- end }}
{{- if ($model.learner).enabled }}
{{- if not (or ($model.drafter).head (eq (($model.drafter).kind | default "") "mtp")) }}
{{- fail (printf "the learner of %s needs a drafter with head: true or kind: mtp" $model.name) }}
{{- end }}
{{- if and $hasLearner (not $isPooled) }}
{{- fail "a gateway has one learner, so only one model may have one, unless inferencePool gives each its own gateways" }}
{{- end }}
{{- $hasLearner = true }}
{{- end }}
{{- $target := include "draftlane.settings" (dict "root" $ "model" $model "component" "target") | fromYaml }}
{{- if and (eq $target.device "cpu") (gt (mul $target.gpus $target.nodes) 1) }}
{{- fail (printf "the target of %s is on a CPU, so it takes neither gpus nor nodes" $model.name) }}
{{- end }}
{{- if gt (int $target.nodes) 1 }}
{{- if $isPooled }}
{{- fail (printf "the target of %s spans several nodes, so it cannot join an InferencePool" $model.name) }}
{{- end }}
{{- if not (or $.Values.modelCache.enabled ($target.weights).volume ($target.weights).image) }}
{{- fail (printf "the target of %s spans several nodes, whose pods are all replaced when one restarts: enable modelCache, or keep its weights on a volume" $model.name) }}
{{- end }}
{{- end }}
{{- end }}
