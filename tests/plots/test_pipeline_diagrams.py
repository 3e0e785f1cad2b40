from ddpkit import plots


def test_the_diagram_of_stages_names_each_layer_and_end_once():
    (axes,) = plots.pipeline_stages(stages=3, layers=2).figure.axes
    labels = [text.get_text() for text in axes.texts]
    assert [x for x in labels if x.startswith("layer")] == [f"layer {i}" for i in range(6)]
    assert (labels.count("embed"), labels.count("head"), labels.count("cotangent")) == (1, 1, 2)
