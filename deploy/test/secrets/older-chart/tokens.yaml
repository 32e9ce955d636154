{{- if not .Values.auth.existingSecret }}
{{- $file := "# Written by Helm, from auth.tokens." }}
{{- range $name, $token := include "watchd.tokens" . | fromJson }}
{{- if not $token.sha256 }}
{{- $kept := lookup "v1" "Secret" $.Release.Namespace (printf "%s-token-%s" (include "watchd.name" $) $name) }}
{{- $secret := dig "data" "token" "" $kept | b64dec | trim | default (randAlphaNum 40) }}
{{- $_ := set $token "sha256" (sha256sum $secret) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "watchd.metadata" (list $ (printf "token-%s" $name)) | nindent 2 }}
data:
  token: {{ b64enc $secret }}
{{- end }}
{{- $file = printf "%s\n\n[[token]]\nname = %q%s" $file $name (include "watchd.tomlLines" $token) }}
{{- end }}
---
# What members read: grants, and only the hashes of the secrets.
apiVersion: v1
kind: Secret
metadata: {{- include "watchd.metadata" (list . "tokens") | nindent 2 }}
data:
  tokens.toml: {{ print $file "\n" | b64enc }}
{{- end }}
