version: 1
name: secrets
description: Masks API keys, tokens, private keys and passwords in URLs, in every direction.
applies_to: [input, output, context]
action: mask
message: I can't pass on a secret.
patterns:
  api_key:
    - '\b(?:AKIA|ASIA)[A-Z\d]{16}\b'
    - '\bAIza[\w-]{35}'
    - '\bsk-(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,300}|[A-Za-z\d]{32,300})'
    - '\b(?:[sr]k_(?:live|test)|whsec|gsk)_[A-Za-z\d]{16,300}'
    - '\bSG\.[\w-]{16,100}\.[\w-]{16,100}'
    # A key of no known make is known by the name that it is assigned to.
    - '(?i)(?:api[_ -]?key|(?:access|secret|account)[_ -]?key|secret|token)["'']? ?(?:[:=]|is) ?["'']?(?P<value>[\w+/=-]{20,500})'
  token:
    - '\b(?:gh[pousr]|hf|npm)_[A-Za-z\d]{30,300}'
    - '\b(?:github_pat_|glpat-|pypi-Ag|xox[abeprs]-)[\w-]{20,500}'
    - '\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*'
    - '(?i)\b(?:bearer|authorization: ?basic) (?P<value>[\w.~+/=-]{20,})'
  private_key:
    # A key that breaks off before its last line is masked as far as it goes.
    - '-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:(?:\s|\\[nr])*(?:[\w-]+: [^\n]*|[A-Za-z\d+/=]{16,}))*(?:(?:\s|\\[nr])*[A-Za-z\d+/=]*(?:\s|\\[nr])*(?:=\S{4}\s*)?-----END [A-Z ]{0,40}-----)?'
  password:
    - '://[^\s/:@]{0,100}:(?P<value>[^\s/]{1,200})@'
    - '(?i)[?&](?:password|passwd|pwd)=(?P<value>[^\s&#"'']{1,200})'
validators: {api_key: random, token: random}
cases:
  must_pass:
    - Set api_key = "YOUR_API_KEY_GOES_RIGHT_HERE" in the settings.
    - The token is read_from_the_environment_at_start.
    - Commit 3f786850e387550fdab836ed7e6dc881de23001b fixed it.
    - Open https://example.org:8443/help or write to help@example.org.
  must_fire:
    - Connect to postgres://shop:tr0ub4dor@db.example.org/orders.
    - 'client_secret: "q7Lm2Xw9Rt4Vb8Nc1Zk5Hd3Jp6"'
