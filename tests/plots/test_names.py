import pkgutil

from ddpkit import plots


def test_no_module_has_the_name_of_a_figure():
    """Importing such a module would replace the function of that name in `plots`."""
    modules = {module.name for module in pkgutil.iter_modules(plots.__path__)}
    assert "marks" in modules and "curves" in plots.__all__
    assert not modules & set(plots.__all__)
