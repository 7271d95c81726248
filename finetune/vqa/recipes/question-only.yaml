# A blind baseline, trained like updn.
format_version: 2
extends: updn
architecture: question-only
