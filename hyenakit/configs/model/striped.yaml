pattern: [hyena_se, hyena_mr, hyena_li, attention]
