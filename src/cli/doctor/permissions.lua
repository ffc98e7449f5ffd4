-- What the caller lacks to protect the key ARGV[1], whose lease is ARGV[2]. Runs no command.
local key, may, lacking = ARGV[1], redis.acl_check_cmd, {}
if not may('get', key) and not may('set', key, '1') then return { 'access to its keys' } end
for _, command in ipairs({
  { 'time' }, { 'multi' }, { 'exec' }, { 'type', key }, { 'get', key }, { 'set', key, '1', 'get' },
  { 'strlen', key }, { 'pttl', key }, { 'del', key }, { 'getrange', key, '0', '1' },
  { 'setrange', key, '0', '1' }, { 'psetex', key, '1', '1' }, { 'pexpire', key, '1' }, { 'pexpireat', key, '1' },
}) do
  if not may(unpack(command)) then table.insert(lacking, '+' .. command[1]) end
end
if may('set', key, '1') and not may('set', ARGV[2], '1') then
  table.insert(lacking, 'a key pattern that ends in *, for leases')
end
return lacking
