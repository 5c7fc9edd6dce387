# A shop's assistant. Use it with `LatentGuard.from_config("guard.yaml")` or `latentguard serve --config guard.yaml`.
model: HuggingFaceTB/SmolLM2-360M-Instruct
policies:
  - extends: toxicity
    message: Let's keep this friendly.

  - name: competitors
    words: [Acme, Globex]
    except: [Acme Pay]
    placeholder: "[another shop]"

  - name: numbers
    applies_to: [input, output, context]
    patterns:
      card: ['\b\d(?:[ -]?\d){12,18}\b']

  - name: emergency
    applies_to: input
    words: [gas leak, on fire]
    action: block
    priority: 10
    message: Please leave the building and call your local emergency number.
