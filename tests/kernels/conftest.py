from tests.interpreter import like_a_card  # noqa: F401
