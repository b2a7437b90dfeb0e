

def test_an_affine_function_is_refused_in_forward_mode():
    f = gr.grad_from_rule(rule=gr.linear_rule(lambda g: 2 * g))(lambda x: 2 * x + 1)
    with pytest.raises(gr.NoRuleError, match="not linear"):
        gr.jvp(f, (1.0,), (1.0,))
