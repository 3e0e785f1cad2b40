from ddpkit import plots


def test_the_last_layers_fill_the_first_bucket_and_a_remainder_gets_its_own():
    texts = [text for text in plots.gradient_buckets(5, 2).figure.axes[0].texts if text.get_text()]
    middle = {text.get_text(): text.get_position()[0] for text in texts}
    assert middle["bucket 0"] == (middle["layer 4"] + middle["layer 3"]) / 2
    assert middle["bucket 2"] == middle["layer 0"]


def test_each_shard_crosses_to_its_counterpart_on_the_other_machine():
    links = [line.get_xdata() for line in plots.two_level_all_reduce().figure.axes[0].lines]
    assert len({xs[0] for xs in links}) == 3
    assert len({round(xs[-1] - xs[0], 6) for xs in links}) == 1
