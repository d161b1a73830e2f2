/* The names and the structure that an import gives a model. */
#include <criterion/criterion.h>
#include <string.h>

#include "client/cli/checkpoint/state_tree.h"

static state_tree tree;
static ckptd_error error;

static void stop(void)
{
    state_tree_free(&tree);
}

TestSuite(state_tree, .fini = stop);

Test(state_tree, each_level_of_the_key_is_a_dict)
{
    cr_assert_eq(state_tree_begin(&tree, "nets/0", &error), CKPTD_OK);
    cr_expect_str_eq(state_tree_add(&tree, "w"), "nets/0/w");
    cr_assert_eq(state_tree_finish(&tree, &error), CKPTD_OK);
    cr_expect_str_eq(tree.structure.data,
                     "{\"version\":1,\"root\":[\"dict\",[\"nets\"],[[\"dict\",[0],"
                     "[[\"dict\",[\"w\"],[[\"tensor\",\"nets/0/w\"]]]]]]]}");
    cr_expect_str_eq(tree.records.data, "{\"models\":[{\"key\":\"nets/0\"}]}");
}

Test(state_tree, no_two_keys_share_a_name)
{
    char long_key[514] = "";
    memset(long_key, 'k', sizeof long_key - 1);
    cr_assert_eq(state_tree_begin(&tree, "", &error), CKPTD_OK);
    cr_expect_str_eq(state_tree_add(&tree, "a/b%\n"), "a%2Fb%25%0A");
    cr_expect_str_eq(state_tree_add(&tree, "12"), "%312");
    cr_expect_str_eq(state_tree_add(&tree, ""), "%");
    cr_expect_str_eq(state_tree_add(&tree, long_key), "%#3");
}

Test(state_tree, an_empty_level_is_refused)
{
    cr_expect_eq(state_tree_begin(&tree, "a//b", &error), CKPTD_ERR_INVALID);
}
